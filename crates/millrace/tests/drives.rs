//! `pcie://` disks, on software controllers.

use std::io::ErrorKind;
use std::sync::{Arc, LazyLock};

use futures_lite::future::{block_on, zip};
use millrace::internal::pci::{QUEUE_MEMORY, set_bus};
use millrace::reactor::{Options, Placement, Runtime};
use millrace::{Pool, Storage};
use nvme_model::{Event, Model, SoftBus};
use nvme_spec::Nsid;

const BUDGET: usize = 8 << 20;

static BUS: LazyLock<Arc<SoftBus>> = LazyLock::new(|| {
    let bus = Arc::new(SoftBus::default());
    bus.limit_locked_memory(Some(BUDGET as u64 + QUEUE_MEMORY));
    set_bus(bus.clone());
    bus
});

fn plug(address: &str) -> Model {
    let model = Model::builder().namespace(512, 2048).namespace(4096, 256).build();
    BUS.plug(address, &model);
    model
}

fn storage(budget: usize) -> Storage {
    let options = Options::new().pool(Pool::new(budget));
    Storage::with_runtime(Runtime::start(&Placement::Unpinned(2), &options).unwrap())
}

#[test]
fn the_disks_of_a_drive_share_its_controller_until_the_last_is_closed() {
    let (model, storage) = (plug("01:00.0"), storage(BUDGET));
    block_on(async {
        let both = zip(
            storage.open("pcie://0000:01:00.0"),
            storage.open("trtype:PCIe traddr:01.00.0 ns:2"),
        );
        let (first, second) = both.await;
        let (first, second) = (first.unwrap(), second.unwrap());
        first.write_from(1, &[1; 512]).await.unwrap();
        first.close().await.unwrap();
        second.write_from(1, &[2; 4096]).await.unwrap();
        let again = storage.open("pcie://01:00.0?nsid=1").await.unwrap();
        assert_eq!(again.read_to_vec(1, 512).await.unwrap(), [1; 512]);
        again.close().await.unwrap();
        assert!(!model.history().contains(&Event::ShutdownRequested));

        second.close().await.unwrap();
        assert!(model.is_released() && model.history().contains(&Event::ShutdownComplete));
        storage.open("pcie://01:00.0").await.unwrap().close().await.unwrap();
    });
    let mut block = [0; 4096];
    model.read(Nsid(2), 1, &mut block);
    assert!(block == [2; 4096]);
    assert_eq!(model.violations(), [""; 0]);
}

#[test]
fn a_refused_disk_leaves_the_drive_as_it_was() {
    let (model, storage) = (plug("02:00.0"), storage(BUDGET));
    block_on(async {
        let missing = storage.open("pcie://02:00.0?nsid=3").await.unwrap_err();
        assert!(missing.to_string().contains("it has 1, 2"), "{missing}");
        assert!(model.is_released());

        let disk = storage.open("pcie://02:00.0").await.unwrap();
        for (spelling, kind) in [
            ("pcie://02:00.0?nsid=1", ErrorKind::ResourceBusy),
            ("pcie://02:00.0?nsid=3", ErrorKind::NotFound),
            ("pcie://02:00.1", ErrorKind::NotFound),
        ] {
            assert_eq!(storage.open(spelling).await.unwrap_err().kind(), kind, "{spelling}");
        }
        disk.write_from(0, &[3; 512]).await.unwrap();
    });
}

#[test]
fn a_drive_whose_disk_was_only_dropped_can_be_opened_at_once() {
    let model = plug("03:00.0");
    let open = |nsid: u32| async move {
        let spec = format!("pcie://03:00.0?nsid={nsid}").parse().unwrap();
        millrace::open(&spec).await.map(drop)
    };
    let reactor = millrace::reactor::Reactor::new(&Options::new().pool(Pool::new(BUDGET)));
    reactor.unwrap().block_on(async {
        for nsid in [1, 2, 1] {
            open(nsid).await.unwrap();
        }
    });
    assert_eq!(model.violations(), [""; 0]);
}

#[test]
fn a_budget_that_cannot_be_locked_is_refused_with_one_that_can() {
    let model = plug("04:00.0");
    let error = block_on(storage(2 * BUDGET).open("pcie://04:00.0")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    for remedy in ["`ulimit -l` to 32768", "--memory 8M"] {
        assert!(error.to_string().contains(remedy), "{error}");
    }
    assert!(model.is_released());
}

#[test]
fn a_drive_is_refused_if_its_queues_on_every_reactor_could_not_be_locked() {
    let (model, options) = (plug("05:00.0"), Options::new().pool(Pool::new(BUDGET)));
    let storage = Storage::with_runtime(Runtime::start(&Placement::Unpinned(9), &options).unwrap());
    let error = block_on(storage.open("pcie://05:00.0")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert!(model.is_released());
}

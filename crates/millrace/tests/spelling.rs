//! The grammar, and what each spelling opens.

use std::io::ErrorKind;

use millrace::internal::{Kind, ListenerSpec, kind, nsid, parse_size};
use millrace::reactor::{Options, Reactor};
use millrace::{Disk, DiskSpec, OpenError};

const UUID: &str = "0f8a6b1c-2d3e-4f50-8a6b-1c2d3e4f5061";

fn open(text: &str) -> Result<Disk, OpenError> {
    Reactor::new(&Options::new()).unwrap().block_on(millrace::open(&text.parse().unwrap()))
}

#[test]
fn sizes_are_powers_of_1024() {
    for (text, bytes) in [
        ("4096", 4096),
        ("512B", 512),
        ("4k", 4096),
        ("4K", 4096),
        ("4KiB", 4096),
        ("4kb", 4096),
        ("1.5G", 3 << 29),
        ("2.000T", 2 << 40),
        ("7.75E", 31 << 58),
    ] {
        assert_eq!(parse_size(text), Ok(bytes), "{text}");
    }
}

#[test]
fn a_spelling_of_countless_options_is_refused_by_its_length() {
    let options = Vec::from_iter((0..10_000).map(|number| format!("ceph.a{number}=")));
    let error = format!("rbd://p/i?{}", options.join("&")).parse::<DiskSpec>();
    assert!(error.unwrap_err().to_string().contains("limit of 64 KiB"));
}

#[test]
fn right_spellings_display_as_typed() {
    for (text, expected) in [
        ("malloc:1G", Kind::Ram),
        ("NULL:10G?block_size=512&read_only=false", Kind::Null),
        ("disk.img", Kind::File),
        ("./odd:name", Kind::File),
        ("file:maloc:1G", Kind::File),
        ("what?.img?", Kind::File),
        ("file:///srv/disk.img?size=1G&shared&engine=AIO", Kind::File),
        ("pcie://0000:01:00.0?nsid=2&read_only", Kind::Drive),
        ("PCIe://5E:00.0/", Kind::Drive),
        ("trtype:PCIe traddr:0000.01.00.0 ns:2", Kind::Drive),
        ("rbd://pool/image", Kind::Image),
        ("RBD://pool/tenant/a%3Fb?conf=c.conf&user=u&ceph.mon_host=[::1]&cores=0x3", Kind::Image),
        ("tcp://127.0.0.1", Kind::Remote),
        ("TCP://[::1]:4421/nqn.2016-06.io.spdk:a/b?digests=both", Kind::Remote),
        ("tcp://localhost/testnqn?hostnqn=nqn.2026-01.com.example:host", Kind::Remote),
        (
            "trtype:tcp ADRFAM:ipv6 traddr:::1 trsvcid=4420 subnqn:nqn.2016-06.io.spdk:a",
            Kind::Remote,
        ),
    ] {
        let spec: DiskSpec = text.parse().unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!((spec.to_string().as_str(), kind(&spec)), (text, expected));
    }
    for (text, expected) in [
        ("malloc:1G", None),
        ("malloc:1G?nsid=7", Some(7)),
        ("trtype:TCP traddr:127.0.0.1 ns:2", Some(2)),
    ] {
        assert_eq!(nsid(&text.parse().unwrap()), expected);
    }
}

#[test]
fn a_wrong_spelling_names_its_fault() {
    for (text, fault) in [
        ("", "no disk is named"),
        ("file:", "no disk is named"),
        ("file://disk.img", "write file:disk.img"),
        ("maloc:1G", "\"maloc\" is not a kind of disk"),
        ("maloc:1G?size=1G", "\"maloc\" is not a kind of disk"),
        ("127.0.0.1:4420", "tcp://HOST:PORT"),
        ("malloc:", "size is missing"),
        ("malloc:0", "size is zero"),
        ("malloc:-1", "not a size"),
        ("malloc:1.G", "not a size"),
        ("malloc:1X", "unknown unit"),
        ("malloc:0.1K", "whole number of bytes"),
        ("malloc:6000", "4096-byte blocks; write 8192"),
        ("a.img?size=1000", "512-byte blocks; write 1024"),
        ("null:8E", "too large"),
        ("null:99999999999999999999999", "too large"),
        ("null:1G?blocksize=512", "no option \"blocksize\"; a null disk takes block_size"),
        ("null:1G?nsid=1&nsid=1", "given twice"),
        ("null:1G?nsid=1?read_only", "join options with &"),
        ("a.img?read_only?size=1G", "join options with &"),
        ("a.img&read_only?size=1G", "comes before the ?"),
        ("null:1G?nsid", "needs a value"),
        ("null:1G?nsid=0", "from 1 to"),
        ("null:1G?nsid=4294967295", "from 1 to"),
        ("null:1G?block_size=520", "power of two"),
        ("null:1G?read_only=maybe", "neither true nor false"),
        ("null:1G?uuid=1234", "32 hexadecimal digits"),
        ("null:1G?nguid=00000000000000000000000000000000", "all zeroes"),
        ("malloc:1G?size=1G", "does not apply to a RAM disk"),
        ("a.img?digests=both", "does not apply to a file"),
        ("a.img?engine=sync", "uring or aio"),
        ("tcp://127.0.0.1?block_size=512", "does not apply to a remote disk"),
        ("a.img?adq", "does not apply to a file"),
        ("trtype:TCP traddr:127.0.0.1 priority:high", "priority=high is not a whole number"),
        ("tcp://127.0.0.1?digests=all", "header, data or both"),
        ("tcp://127.0.0.1?hostnqn=me", "must start with"),
        ("tcp:127.0.0.1", "// is missing"),
        ("tcp://", "host is missing"),
        ("tcp://::1:4420", "brackets"),
        ("tcp://[::1:4420", "no closing ]"),
        ("tcp://[localhost]", "not an IPv6 address"),
        ("tcp://[::1]4420", "follows the ]"),
        ("tcp://127.0.1", "not an IPv4 address"),
        ("tcp://127.0.0.1:65536", "not a port"),
        ("tcp://127.0.0.1:0", "port 0"),
        ("trtype:TCP", "add traddr"),
        ("traddr:127.0.0.1", "add trtype"),
        ("trtype:TCP traddr:127.0.0.1 port:1", "not KEY:VALUE"),
        ("trtype:TCP traddr:127.0.0.1 traddr:127.0.0.1", "given twice"),
        ("trtype:TCP traddr:127.0.0.1 ns:1?nsid=2", "given twice"),
        ("trtype:TCP traddr:127.0.0.1 adrfam:IB", "IPv4 or IPv6"),
        ("pcie://", "not a PCI address"),
        ("pcie://nvme0", "not a PCI address"),
        ("pcie:01:00.0", "write pcie://01:00.0"),
        ("0000:01:00.0", "write pcie://0000:01:00.0"),
        ("pcie://01:00.0?block_size=512", "does not apply to a PCIe drive"),
        ("trtype:PCIe", "traddr:0000:01:00.0"),
        ("trtype:PCIe traddr:01:00.0 trsvcid:4420", "has no adrfam, trsvcid"),
        ("rbd:pool/image", "the // is missing"),
        ("rbd://image", "a pool and an image"),
        ("rbd://pool//image", "a pool and an image"),
        ("rbd://pool/image@monday", "rbd clone"),
        ("rbd://pool/100%", "%25"),
        ("rbd://pool/a%00", "NUL"),
        ("rbd://pool/image?shared", "does not apply to a Ceph image"),
        ("rbd://pool/image?ceph.key=AQD", "a Ceph secret"),
        ("rbd:pool/image?user=u&key=AQD", "a Ceph secret"),
        ("rbd://pool/image?conf=%44HHC-1:00:AAAA:", "a secret is given"),
        ("rbd://pool/image?user=client.", "is not a Ceph user"),
        ("rbd://pool/image?user=client.client.u", "is not a Ceph user"),
        ("rdb://pool/image?Ceph.rgw-Secret=AQD?read_only", "a Ceph secret"),
        ("rbd://pool/image?ceph.rbd-cache=true", "always false"),
        ("rbd://pool/image?ceph.rados_osd_op_timeout=5", "land after it has failed"),
        ("a.img?ceph.mon_host=x", "does not apply"),
    ] {
        let error = text.parse::<DiskSpec>().expect_err(text).to_string();
        assert!(error.contains(fault), "{text}: {error}");
    }
}

#[test]
fn whatever_parses_parses_again_from_its_display() {
    let pieces: Vec<&str> =
        "malloc:|null:|file:|tcp://|trtype:tcp |traddr:|?|&|=|/|:|[|]|::1|.|%|é| \
                             |0|4|99999999999999999999|k|E|size|nsid|uuid|shared"
            .split('|')
            .collect();
    let (mut rng, mut parsed) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..7)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        if let Ok(spec) = text.parse::<DiskSpec>() {
            assert_eq!(spec.to_string().parse(), Ok(spec));
            parsed += 1;
        }
        if let Ok(listener) = text.parse::<ListenerSpec>() {
            assert_eq!(listener.to_string().parse(), Ok(listener));
        }
    }
    assert!(parsed > 1000);
}

#[test]
fn listeners_resolve_and_default_to_port_4420() {
    for (text, address) in [
        ("tcp://127.0.0.1", "127.0.0.1:4420"),
        ("TCP://0.0.0.0:0/", "0.0.0.0:0"),
        ("tcp://[::1]:9", "[::1]:9"),
        ("tcp://localhost", "127.0.0.1:4420"),
    ] {
        assert_eq!(text.parse::<ListenerSpec>().unwrap().resolve().unwrap().to_string(), address);
    }
    for (text, fault) in [
        ("127.0.0.1:4420", "transport is missing"),
        ("udp://127.0.0.1", "not a transport"),
        ("tcp://127.0.0.1/nqn", "no NQN"),
        ("tcp://::", "brackets"),
    ] {
        let error = text.parse::<ListenerSpec>().expect_err(text).to_string();
        assert!(error.contains(fault), "{text}: {error}");
    }
}

#[test]
#[cfg(not(feature = "rdma"))]
fn without_its_feature_rdma_says_how_to_get_it() {
    for error in [
        "rdma://127.0.0.1".parse::<DiskSpec>().unwrap_err(),
        "trtype:RDMA traddr:127.0.0.1".parse::<DiskSpec>().unwrap_err(),
        "RDMA://127.0.0.1".parse::<ListenerSpec>().unwrap_err(),
    ] {
        assert!(error.to_string().contains("cargo build --release --features rdma"), "{error}");
    }
}

#[test]
fn options_reach_the_disk() {
    let text = format!("null:1M?block_size=512&read_only&uuid={UUID}&nguid={}", "ab".repeat(16));
    let disk = open(&text).unwrap();
    let (info, identity) = (disk.info(), disk.identity());
    assert_eq!((disk.name(), info.block_size, info.blocks), (text.as_str(), 512, 2048));
    assert!(info.read_only);
    assert_eq!((identity.uuid.to_string().as_str(), identity.nguid), (UUID, [0xab; 16]));
    assert_eq!(open("malloc:1M").unwrap().info().block_size, 4096);
}

#[test]
fn only_size_creates_a_file_and_it_never_shrinks_one() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("disk.img").display().to_string();
    let error = open(&path).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(error.to_string().contains(&path), "{error}");

    let info = open(&format!("file:{path}?size=2M")).unwrap().info();
    assert_eq!((info.size(), info.block_size, info.shared), (2 << 20, 512, false));
    let info = open(&format!("{path}?size=1M&block_size=4k&shared")).unwrap().info();
    assert_eq!((info.size(), info.block_size, info.shared), (2 << 20, 4096, true));
}

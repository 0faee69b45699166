//! The NVMe driver alone, with no reactor and no block layer. It says what a drive is, and prints
//! the SHA-256 of the first 4 MiB of its first namespace. It writes nothing.
//!
//! ```sh
//! sudo tgt pci bind 0000:01:00.0 --user "$USER"
//! cargo run -p nvme-pcie --example bare_driver 0000:01:00.0
//! ```

use std::collections::VecDeque;
use std::error::Error;
use std::process::ExitCode;

use nvme_pcie::{Drive, Op, Options, Pool};
use sha2::{Digest, Sha256};

const TOTAL_LEN: u64 = 4 << 20;
const READ_LEN: u64 = 64 << 10;
const DEPTH: usize = 8;

fn main() -> ExitCode {
    let Some(address) = std::env::args().nth(1) else {
        eprintln!("usage: bare_driver ADDRESS, such as 0000:01:00.0");
        return ExitCode::from(2);
    };
    if let Err(error) = run(&address) {
        eprintln!("bare_driver: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(address: &str) -> Result<(), Box<dyn Error>> {
    let drive = Drive::open(address, &Options::new())?;
    let outcome = inspect(&drive);
    // Only this shuts the drive down. One that is just dropped may count an unsafe shutdown.
    drive.close()?;
    outcome
}

fn inspect(drive: &Drive) -> Result<(), Box<dyn Error>> {
    let controller = drive.controller();
    let about = controller.info();
    println!("{}, serial number {}, firmware {}", about.model, about.serial, about.firmware);

    let nsid = *controller.namespaces().first().ok_or("the drive has no namespace")?;
    let namespace = controller.namespace_info(nsid)?;
    let block_size = u64::from(namespace.block_size);
    println!("namespace {nsid}: {} blocks of {block_size} bytes", namespace.blocks);

    // The drive writes straight into the pool's buffers.
    let (queue, pool) = (drive.queue_pair()?, Pool::new(DEPTH * READ_LEN as usize));
    let (end, step) = (namespace.blocks.min(TOTAL_LEN / block_size), READ_LEN / block_size);
    let mut unread = (0..end).step_by(step as usize);
    let (mut in_flight, mut hash) = (VecDeque::new(), Sha256::new());
    loop {
        for lba in unread.by_ref().take(DEPTH - in_flight.len()) {
            let blocks = step.min(end - lba);
            let mut io = queue.io(Op::Read, lba, blocks);
            io.push_buf(pool.try_alloc((blocks * block_size) as usize)?);
            in_flight.push_back(queue.run(nsid, io));
        }
        // Nothing moves unless the drive is polled. Waiting for one read polls for them all.
        let Some(oldest) = in_flight.pop_front() else { break };
        let (result, io) = drive.wait(oldest);
        result?;
        io.segments().for_each(|bytes| hash.update(bytes));
        // Dropping the request gives its buffer back to the pool.
    }

    let digest: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    println!("SHA-256 of the first {} bytes: {digest}", end * block_size);
    Ok(())
}

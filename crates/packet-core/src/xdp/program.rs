//! The XDP program that steers each queue's frames to its socket. Numbers and layouts are those of
//! `linux/bpf.h`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

use super::{cannot, outcome};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const LINK_DETACH: u32 = 34;

const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const SKB_MODE: u32 = 1 << 1;
const DRIVER_MODE: u32 = 1 << 2;

#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    const LOAD_WORD: u8 = 0x61;
    /// It takes two instructions' room.
    const LOAD_WIDE: u8 = 0x18;
    const MOVE: u8 = 0xb7;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;

    fn new(opcode: u8, to: u8, from: u8, offset: i16, immediate: i32) -> Self {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        Self { opcode, registers, offset, immediate }
    }
}

/// `return bpf_redirect_map(sockets, context->rx_queue_index, XDP_PASS)`
fn instructions(sockets: &OwnedFd) -> [Instruction; 6] {
    use Instruction as I;
    const RX_QUEUE_INDEX: i16 = 16;
    const PSEUDO_MAP_FD: u8 = 1;
    const XDP_PASS: i32 = 2;
    const REDIRECT_MAP: i32 = 51;
    [
        I::new(I::LOAD_WORD, 2, 1, RX_QUEUE_INDEX, 0),
        I::new(I::LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, sockets.as_raw_fd()),
        I::new(0, 0, 0, 0, 0),
        I::new(I::MOVE, 3, 0, 0, XDP_PASS),
        I::new(I::CALL, 0, 0, 0, REDIRECT_MAP),
        I::new(I::EXIT, 0, 0, 0, 0),
    ]
}

#[repr(C)]
struct Load {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    /// The log, the kernel's version and the flags.
    unused: [u32; 6],
    name: [u8; 16],
}

#[repr(C)]
struct Update {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

/// An attached program. The kernel detaches it if the process dies.
pub(super) struct Program {
    link: OwnedFd,
    sockets: OwnedFd,
    generic: bool,
}

impl Program {
    /// Until a queue is [steered](Self::steer), its frames go to the network stack.
    pub(super) fn attach(interface: u32, queues: u16) -> io::Result<Self> {
        // SAFETY: these are the type, the sizes of key and value, and the number of entries.
        let sockets = unsafe { create(MAP_CREATE, &[MAP_TYPE_XSKMAP, 4, 4, queues.into()]) }
            .map_err(cannot("make a BPF map"))?;
        let instructions = instructions(&sockets);
        let load = Load {
            program_type: PROG_TYPE_XDP,
            instruction_count: instructions.len() as u32,
            instructions: instructions.as_ptr().expose_provenance() as u64,
            license: c"MIT OR Apache-2.0".as_ptr().expose_provenance() as u64,
            unused: [0; _],
            name: *b"millrace\0\0\0\0\0\0\0\0",
        };
        // SAFETY: the instructions and the string outlive the call.
        let program = unsafe { create(PROG_LOAD, &load) }.map_err(cannot("load an XDP program"))?;

        let link = |mode| {
            let attributes = [program.as_raw_fd() as u32, interface, ATTACH_TYPE_XDP, mode];
            // SAFETY: these are the command's first fields, and none is an address.
            unsafe { create(LINK_CREATE, &attributes) }
        };
        let (link, generic) = match link(DRIVER_MODE) {
            // A driver may lack XDP, or refuse it with its present settings.
            Err(errno) if errno != Errno::BUSY && errno != Errno::EXIST => (link(SKB_MODE), true),
            link => (link, false),
        };
        let link = link.map_err(|errno| {
            let whose = match errno {
                Errno::BUSY => "it already has an XDP program",
                // The kernel gives one answer for a program in the other mode, and for one above.
                Errno::EXIST => {
                    "it already has an XDP program, or a bond, bridge or VLAN on top of it has"
                }
                _ => {
                    return cannot("attach an XDP program, which takes Linux 5.11 or later")(errno);
                }
            };
            let text = format!("{whose}; `ip link` shows that, so stop whatever attached it");
            io::Error::new(io::ErrorKind::ResourceBusy, text)
        })?;
        Ok(Self { link, sockets, generic })
    }

    /// Whether the network stack runs it, and not the interface's driver.
    pub(super) fn is_generic(&self) -> bool {
        self.generic
    }

    pub(super) fn steer(&self, queue: u16, socket: BorrowedFd<'_>) -> io::Result<()> {
        let (key, value) = (u32::from(queue), socket.as_raw_fd());
        let update = Update {
            map: self.sockets.as_raw_fd() as u32,
            padding: 0,
            key: (&raw const key).expose_provenance() as u64,
            value: (&raw const value).expose_provenance() as u64,
            flags: 0,
        };
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        let updated = unsafe { bpf(MAP_UPDATE_ELEM, &update) };
        updated.map(drop).map_err(cannot(format_args!("steer queue {queue} to its socket")))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // A child that another thread is starting has the descriptor too, so closing may not do it.
        // SAFETY: that is the command's only field. If it fails, the interface has gone.
        let _ = unsafe { bpf(LINK_DETACH, &(self.link.as_raw_fd() as u32)) };
    }
}

/// # Safety
/// `attributes` is the start of the command's structure, and every address in it is valid.
unsafe fn bpf<T>(command: u32, attributes: &T) -> Result<i64, Errno> {
    // SAFETY: by the caller's promise. The kernel takes the fields that are left out as zero.
    outcome(unsafe {
        libc::syscall(libc::SYS_bpf, command, &raw const *attributes, size_of::<T>())
    })
}

/// # Safety
/// As for [`bpf`], and the command makes a descriptor.
unsafe fn create<T>(command: u32, attributes: &T) -> Result<OwnedFd, Errno> {
    // SAFETY: by the caller's promise; nobody else has the new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd as _)) }
}

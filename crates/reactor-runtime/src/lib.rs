//! A thread-per-core executor.
//!
//! A [`Reactor`] runs tasks that need not be `Send`, [`Poller`]s, timers and sockets, all on one
//! thread. It spins while there is work and sleeps shortly after there is none. It uses
//! io_uring, or epoll and Linux AIO where that is forbidden.
//!
//! A [`Runtime`] starts one reactor a core. They share nothing, and talk through [`Handle`]s:
//!
//! ```
//! use std::{rc::Rc, time::Duration};
//! use reactor_runtime::{Options, Placement, Runtime, spawn, time};
//!
//! let runtime = Runtime::start(&Placement::Unpinned(2), &Options::new())?;
//! let answer = runtime.reactors()[1].spawn(|| async {
//!     let local = Rc::new(21);
//!     let task = spawn(async move { *local * 2 });
//!     time::sleep(Duration::from_millis(1)).await;
//!     task.await
//! });
//! assert_eq!(answer.wait()?, 42);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A program can also own a reactor, and [`step`](Reactor::step) it from its own loop. The
//! example `custom_poller` has a poller that lets its reactor sleep.
//!
//! The free functions of this crate act on the current reactor, and panic outside one.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("Millrace needs a 64-bit target");

mod blocking;
mod cores;
mod driver;
mod file;
mod mailbox;
#[cfg(all(test, loom))]
mod models;
pub mod net;
mod numa;
mod options;
mod poller;
mod reactor;
mod runtime;
mod state;
mod stats;
mod task;
pub mod time;
mod waker;
mod watched;

pub use blocking::spawn_blocking;
pub use cores::{CoreSet, ParseCoresError};
pub use mailbox::{Handle, Remote, Stopped};
pub use options::{Backend, Options, PollMode};
pub use poller::{Idle, Poller, PollerGuard, add_poller};
pub use reactor::Reactor;
pub use runtime::{Placement, Runtime};
pub use state::{backend, pool};
pub use stats::ReactorStats;
pub use task::{Task, spawn, yield_now};

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::blocking::{Chore, Share};
    pub use crate::cores::leave_reactors;
    pub use crate::file::File;
    pub use crate::file::op::{Carrier, Completion, Engine, FileOp, submit};
    pub use crate::net::internal::{connect_with, poll_peek};
    pub use crate::net::nic::{NapiId, busy_poll};
    pub use crate::numa::{cores_near, nearest_reactor, node_of_core};
    pub use crate::reactor::with_virtual_clock;
    pub use crate::state::{local, on_reactor};
    pub use crate::time::clock::{Clock, VirtualClock};
    pub use crate::watched::Watched;
}

//! The driver alone, for a program with a loop of its own.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Instant;

use nvme_host::internal::{PassiveAdmin, is_shut_down};
use nvme_host::{Controller, Error, Options, QueuePair};
use vfio_pci::Function;

use crate::transport::connector;

/// A drive that makes progress only when it is polled.
///
/// Another thread takes a clone of the [`controller`](Self::controller), and makes and polls a
/// [`QueuePair`] of its own. The drive must still be polled, every few milliseconds or oftener,
/// for it sets up queues and recovers from errors.
///
/// [`close`](Self::close) shuts the drive down. Dropping this only stops it.
#[derive(Debug)]
pub struct Drive {
    admin: RefCell<PassiveAdmin>,
    controller: Controller,
    queues: RefCell<Vec<Weak<QueuePair>>>,
}

/// As [`Drive::open`], for a function that is already open, or is a model.
pub fn open_function(function: Arc<dyn Function>, options: &Options) -> Result<Drive, Error> {
    let (admin, controller) = PassiveAdmin::new(connector(function)?, options)?;
    let drive = Drive { admin: admin.into(), controller, queues: RefCell::default() };
    drive.wait(poll_fn(|_| match drive.controller.failure() {
        Some(cause) => Poll::Ready(Err(cause)),
        None if drive.controller.is_connected() => Poll::Ready(Ok(())),
        None => Poll::Pending,
    }))?;
    Ok(drive)
}

impl Drive {
    /// Takes the drive at a PCI address such as `0000:01:00.0`, resets it and learns its
    /// namespaces. It blocks until that is done.
    pub fn open(address: &str, options: &Options) -> Result<Self, Error> {
        open_function(crate::open(address)?, options)
    }

    /// Its namespaces, health and admin commands. [`wait`](Self::wait) runs their futures.
    pub fn controller(&self) -> &Controller {
        &self.controller
    }

    /// A queue pair that [`poll`](Self::poll) looks after, for as long as the caller keeps it.
    pub fn queue_pair(&self) -> Result<Rc<QueuePair>, Error> {
        let queue = Rc::new(QueuePair::new(&self.controller)?);
        let mut queues = self.queues.borrow_mut();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Rc::downgrade(&queue));
        Ok(queue)
    }

    /// Polls the admin queue and the drive's own queue pairs. Says how many requests ended.
    pub fn poll(&self, now: Instant) -> usize {
        self.admin.borrow_mut().poll(now);
        // No borrow is held while hooks run.
        let queues = (0..).map_while(|index| self.queues.borrow().get(index).map(Weak::upgrade));
        queues.flatten().map(|queue| queue.poll(now)).sum()
    }

    /// Polls the drive until `future` is done.
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(value) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return value;
            }
            if self.poll(Instant::now()) == 0 {
                thread::yield_now();
            }
        }
    }

    /// Lets the commands in flight finish, has the drive save its cache, and releases it. Queue
    /// pairs on other threads must be polled meanwhile, or have been dropped.
    ///
    /// It fails unless the drive confirms that its cache is saved, but releases it all the same.
    pub fn close(self) -> Result<(), Error> {
        self.wait(self.controller.shutdown());
        self.poll(Instant::now());
        self.controller.failure().filter(|_| !is_shut_down(&self.controller)).map_or(Ok(()), Err)
    }
}

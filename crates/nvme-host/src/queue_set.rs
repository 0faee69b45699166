//! A reactor's I/O queues to one controller, which all its namespaces share, and the channels that
//! lead into them.
//!
//! The set outlasts its channels and keeps its links, since a target may take the closing of one
//! queue as the end of the association. Without channels it sends nothing, so nobody waits for it.

mod backlog;
mod worker;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Waker;

use bdev_core::{Channel, Io, IoError, Op};
use nvme_spec::Nsid;

use self::backlog::Backlog;
use self::worker::Worker;
use crate::controller::Controller;
use crate::error::{Error, ErrorKind, error};
use crate::machine::drive;
use crate::namespace::Tracked;
use crate::request::IoRequest;
use crate::shared::{Shared, State};

struct QueueSet {
    shared: Arc<Shared>,
    backlog: RefCell<Backlog>,
    worker: RefCell<Waker>,
    paths: Cell<usize>,
    /// It has links, or is opening them.
    linked: Cell<bool>,
    /// A channel has been shut down since the backlog was last looked through.
    needs_sweep: Cell<bool>,
    /// The worker has ended.
    closed: Cell<bool>,
}

/// A reactor's sets.
#[derive(Default)]
struct Sets(RefCell<Vec<Weak<QueueSet>>>);

impl QueueSet {
    fn current(shared: &Arc<Shared>) -> Rc<Self> {
        let sets = reactor_runtime::internal::local(Rc::<Sets>::default);
        let mut sets = sets.0.borrow_mut();
        sets.retain(|set| set.strong_count() > 0);
        let mut all = sets.iter().filter_map(Weak::upgrade);
        all.find(|set| Arc::ptr_eq(&set.shared, shared)).unwrap_or_else(|| {
            let (backlog, paths, linked, needs_sweep, closed) = Default::default();
            let (shared, worker) = (shared.clone(), Waker::noop().clone().into());
            let set = Rc::new(Self { shared, backlog, worker, paths, linked, needs_sweep, closed });
            let worker = Worker(set.clone());
            reactor_runtime::spawn(drive(async |clock| worker.run(clock).await)).detach();
            sets.push(Rc::downgrade(&set));
            set
        })
    }

    /// Changes `paths` or `linked`, and the controller's counts with them.
    fn recount(&self, state: &mut State, paths: usize, linked: bool) {
        let counts = |paths, linked| (usize::from(paths > 0), usize::from(paths > 0 && linked));
        let was = counts(self.paths.replace(paths), self.linked.replace(linked));
        let is = counts(paths, linked);
        state.users = state.users - was.0 + is.0;
        state.linked = state.linked - was.1 + is.1;
    }

    fn unlink(&self) {
        self.shared.update(|state| self.recount(state, self.paths.get(), false));
    }
}

/// One namespace's way into a set. Its channel and its requests keep it.
pub(crate) struct Path {
    pub(crate) nsid: Nsid,
    pub(crate) zeroes_deallocate: bool,
    volatile_cache: bool,
    shut_down: Cell<bool>,
    tracked: Arc<Tracked>,
    set: Rc<QueueSet>,
    _controller: Controller,
}

impl Drop for Path {
    fn drop(&mut self) {
        let set = &self.set;
        set.shared.update(|state| set.recount(state, set.paths.get() - 1, set.linked.get()));
    }
}

pub(crate) fn open_channel(
    controller: Controller,
    tracked: Arc<Tracked>,
) -> Result<impl Channel, Error> {
    let set = QueueSet::current(controller.shared());
    set.shared.update(|state| {
        let (route, queues) = (&set.shared.route, state.offer.queues);
        if set.paths.get() == 0 && state.users >= queues.into() {
            let cause = format!(
                "{route}: other reactors use all {queues} of its I/O queues; use fewer cores, or \
                 allow more queues on the target"
            );
            return Err(error(ErrorKind::Unsupported, cause));
        }
        set.recount(state, set.paths.get() + 1, set.linked.get());
        Ok(())
    })?;
    Ok(NamespaceChannel(Rc::new(Path {
        nsid: tracked.nsid,
        zeroes_deallocate: tracked.description.zeroes_deallocate,
        volatile_cache: tracked.description.info.volatile_cache,
        shut_down: false.into(),
        tracked,
        set,
        _controller: controller,
    })))
}

struct NamespaceChannel(Rc<Path>);

impl Channel for NamespaceChannel {
    #[inline]
    fn submit(&self, io: Io) {
        let (path, set) = (&self.0, &self.0.set);
        if set.closed.get() || path.shut_down.get() {
            io.complete(Err(IoError::Removed));
        } else if io.op() == Op::Flush && !path.volatile_cache {
            io.complete(Ok(()));
        } else if set.backlog.borrow_mut().push(IoRequest { io, path: path.clone(), retries: 0 }) {
            set.worker.borrow().wake_by_ref();
        }
    }

    fn shut_down(&self) {
        self.0.shut_down.set(true);
        self.0.set.needs_sweep.set(true);
        self.0.set.worker.borrow().wake_by_ref();
    }
}

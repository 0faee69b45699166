//! Wakers that are only a name: a reactor's id and a task's slot, packed into the data pointer.
//!
//! Cloning and dropping one is free, and safe on any thread at any time. A waker that outlives its
//! task can only cause a spurious poll of the slot's next tenant.

use std::ptr;
use std::task::{RawWaker, RawWakerVTable, Waker};

use crate::mailbox::Mailbox;
use crate::state::State;

static VTABLE: RawWakerVTable =
    RawWakerVTable::new(|name| RawWaker::new(name, &VTABLE), wake, wake, |_| ());

#[inline]
pub(crate) fn waker(reactor: u32, slot: u32) -> Waker {
    let name = ptr::without_provenance((reactor as usize) << 32 | slot as usize);
    // SAFETY: the functions never dereference the pointer, and are safe on any thread.
    unsafe { Waker::new(name, &VTABLE) }
}

fn wake(name: *const ()) {
    let (reactor, slot) = ((name.addr() >> 32) as u32, name.addr() as u32);
    let local = State::try_with(|state| (state.id == reactor).then(|| state.tasks.schedule(slot)));
    if local.flatten().is_none() {
        Mailbox::wake(reactor, slot);
    }
}

//! Ending a run early, from any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use event_listener::Event;

/// A switch that all clones share.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<(AtomicBool, Event)>);

impl Stop {
    /// Has every job stop making requests, and finish those that it has made.
    pub fn request(&self) {
        self.0.0.store(true, Ordering::SeqCst);
        self.0.1.notify(usize::MAX);
    }

    /// Whether a stop has been requested.
    pub fn is_requested(&self) -> bool {
        self.0.0.load(Ordering::SeqCst)
    }

    /// Completes once a stop has been requested.
    pub async fn requested(&self) {
        let listener = self.0.1.listen();
        if !self.is_requested() {
            listener.await;
        }
    }
}

//! Giving a volume clusters of its own, a step at a time so that other jobs get their turn.

use std::ops::Range;
use std::sync::Arc;

use super::Owner;
use super::commit::Change;
use super::remap::BATCH_CLUSTERS;
use crate::error::Error;
use crate::format::{FAN, MAX_HEIGHT};
use crate::view::{Version, Window};

/// Which clusters a volume is to have to itself.
#[derive(Clone)]
pub(crate) enum Goal {
    /// All of these, holes too.
    Range(Range<u64>),
    /// Those that it shares with its parent, but not with the parent's own.
    Inherited,
}

impl Owner {
    /// The volume that `version` came from, if that is still there.
    pub(super) fn parent(&self, version: &Version) -> Option<&Version> {
        let mut versions = self.slots.values().map(|slot| &slot.version);
        versions.find(|other| other.record.preamble.uuid == version.record.parent)
    }

    /// The clusters of `goal`, from `from` on, that are not yet private.
    fn wanted<'a>(
        &'a self,
        version: &'a Version,
        goal: &Goal,
        from: u64,
    ) -> Box<dyn Iterator<Item = u64> + 'a> {
        let map = &version.map;
        let lacking = move |index: &u64| !map.get(*index).is_private();
        match goal {
            Goal::Range(range) => Box::new((from.max(range.start)..range.end).filter(lacking)),
            Goal::Inherited => {
                let parent = self.parent(version);
                let grandparent = parent.and_then(|parent| self.parent(parent));
                let shares = move |other: Option<&Version>, index| {
                    other.is_some_and(|it| it.map.get(index).cluster() == map.get(index).cluster())
                };
                let inherited = move |&at: &u64| shares(parent, at) && !shares(grandparent, at);
                Box::new(map.mapped_from(from).filter(inherited))
            }
        }
    }

    /// Fails unless there is room, as things stand, for `clusters` more.
    pub(crate) fn check_room(&self, clusters: u64) -> Result<(), Error> {
        let fits = self.space.cost(clusters) <= self.space.available();
        fits.then_some(()).ok_or(Error::NoSpace)
    }

    /// Fails unless there is room, as things stand, to reach `goal`.
    pub(crate) fn check_goal(&self, window: &Arc<Window>, goal: &Goal) -> Result<(), Error> {
        let version = self.editable(window)?;
        let new = self
            .wanted(&version, goal, 0)
            .filter(|&at| !self.space.is_sole_owner(&version.map, at));
        self.check_room(new.take(self.space.available() as usize + 1).count() as u64)
    }

    /// Takes a step towards `goal` from cluster `from`, and says where the next one starts.
    pub(crate) async fn fill(
        &mut self,
        window: &Arc<Window>,
        goal: &Goal,
        from: u64,
    ) -> Result<Option<u64>, Error> {
        let version = self.editable(window)?;
        let step: Vec<u64> = self.wanted(&version, goal, from).take(BATCH_CLUSTERS).collect();
        // Scattered clusters each need pages of their own as well.
        self.make_room(step.len() as u64 * u64::from(MAX_HEIGHT)).await;
        let mut change = Change::default();
        let claimed = step.iter().try_for_each(|&at| self.claim(&mut change, window.slot, at));
        self.commit(change).await?;
        claimed.map(|()| step.last().map(|last| last + 1))
    }

    /// Gives back one page's worth of what a failed growth left past the volume's end. Says whether
    /// there was any.
    pub(crate) async fn trim(&mut self, window: &Arc<Window>) -> Result<bool, Error> {
        let version = self.editable(window)?;
        let Some(first) = version.map.next_mapped(version.record.clusters.get()) else {
            return Ok(false);
        };
        let (mut change, end) = (Change::default(), (first + 1).next_multiple_of(FAN as u64));
        let released = self.release(&mut change, window.slot, &version, first..end);
        self.commit(change).await?;
        released.map(|()| true)
    }
}

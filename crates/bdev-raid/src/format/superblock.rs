//! The description of an array that each member carries.

use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{MAX_MEMBERS, MAX_NAME, PAGE, is_sealed, seal};
use crate::layout::Layout;
use crate::options::Level;

const MAGIC: [u8; 8] = *b"MILLRACE";
const KIND: [u8; 8] = *b"RAID\0\0\0\0";
const VERSION: u32 = 1;
const RESERVED: usize = 624;
const CHECKSUM_AT: usize = std::mem::offset_of!(Stored, checksum);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    magic: [u8; 8],
    kind: [u8; 8],
    version: U32,
    checksum: U32,
    compatible: U64,
    read_only: U64,
    incompatible: U64,
    uuid: [u8; 16],
    generation: U64,
    floor: U64,
    level: U32,
    members: U32,
    parity: U32,
    own_slot: U32,
    block_size: U32,
    log_groups: U32,
    strip: U64,
    region: U64,
    data_offset: U64,
    name: [u8; MAX_NAME],
    origin: [u8; 16],
    reserved: [u8; RESERVED],
    slots: [StoredSlot; MAX_MEMBERS],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct StoredSlot {
    token: [u8; 16],
    state: U32,
    reserved: U32,
    rows: U64,
    mark: U64,
    reserved_too: U64,
}

#[derive(Clone, Debug)]
pub(crate) struct Superblock {
    pub(crate) name: String,
    pub(crate) uuid: Uuid,
    /// Random, to tell apart arrays that a user gave the same UUID.
    pub(crate) origin: Uuid,
    pub(crate) layout: Layout,
    pub(crate) generation: u64,
    /// A generation that every member in use is known to have stored.
    pub(crate) floor: u64,
    pub(crate) extensions: Box<Extensions>,
    pub(crate) slots: Vec<Slot>,
}

/// What only a later release gives a meaning to. It is carried over, so that a rollback loses nothing.
#[derive(Clone, Debug, FromZeros)]
pub(crate) struct Extensions {
    compatible: u64,
    read_only: u64,
    reserved: [u8; RESERVED],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// Names one stay of one disk in this slot.
    pub(crate) token: Uuid,
    pub(crate) standing: Standing,
    pub(crate) rows: u64,
    /// Carried over for as long as the token.
    reserved: (U32, U64),
}

impl Slot {
    /// For a disk that joins.
    pub(crate) fn new(standing: Standing, rows: u64) -> Self {
        Self { token: Uuid::new_v4(), standing, rows, reserved: Default::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Vacant,
    InSync,
    /// Before row `close_until`, it differs from what it should hold only in marked regions.
    Rebuilding {
        close_until: u64,
    },
    /// It was in sync before generation `since`, and has missed only writes to marked regions.
    Dropped {
        since: u64,
    },
}

impl Standing {
    /// Whether the member is written.
    pub(crate) fn is_in_use(self) -> bool {
        matches!(self, Self::InSync | Self::Rebuilding { .. })
    }

    /// What it becomes if the member goes, and `generation` is the last that it may have.
    pub(crate) fn after_leaving(self, generation: u64) -> Self {
        match self {
            Self::InSync => Self::Dropped { since: generation + 1 },
            Self::Rebuilding { .. } => Self::Vacant,
            gone => gone,
        }
    }
}

/// Why a page is not a superblock that can be used.
#[derive(Debug)]
pub(crate) enum Flaw {
    Blank,
    /// It is another of Millrace's formats.
    Foreign,
    Damaged(String),
    Newer(String),
}

impl Superblock {
    /// The size of the array.
    pub(crate) fn blocks(&self) -> u64 {
        self.slots[..self.layout.data_columns()].iter().map(|slot| slot.rows).sum()
    }

    /// The features that keep this release from writing to any member.
    pub(crate) fn read_only_features(&self) -> u64 {
        self.extensions.read_only
    }

    pub(crate) fn is_same_array(&self, other: &Self) -> bool {
        (self.uuid, self.origin) == (other.uuid, other.origin)
    }

    /// Whether this disagrees with `later` about a member's loss although it has been in use since,
    /// so that it cannot be part of that one's past.
    pub(crate) fn contradicts(&self, later: &Self) -> bool {
        self.slots.iter().zip(&later.slots).any(|(ours, theirs)| {
            match (ours.standing, theirs.standing) {
                (Standing::Dropped { since }, other) | (other, Standing::Dropped { since }) => {
                    ours.token == theirs.token && other.is_in_use() && since <= self.floor
                }
                _ => false,
            }
        })
    }

    pub(crate) fn encode(&self, own_slot: usize) -> [u8; PAGE] {
        let layout = &self.layout;
        let (level, parity) = match layout.level {
            Level::Stripe => (1, 0),
            Level::Concat => (2, 0),
            Level::Mirror => (3, 0),
            Level::Parity(parity) => (4, parity),
        };
        let mut stored = Stored {
            magic: MAGIC,
            kind: KIND,
            version: VERSION.into(),
            compatible: self.extensions.compatible.into(),
            read_only: self.extensions.read_only.into(),
            reserved: self.extensions.reserved,
            uuid: self.uuid.into_bytes(),
            origin: self.origin.into_bytes(),
            generation: self.generation.into(),
            floor: self.floor.into(),
            level: U32::new(level),
            members: U32::new(layout.members as u32),
            parity: U32::new(parity.into()),
            own_slot: U32::new(own_slot as u32),
            block_size: layout.block_size.into(),
            log_groups: U32::new(layout.log_groups as u32),
            strip: layout.strip.into(),
            region: layout.region.into(),
            data_offset: layout.data_offset.into(),
            ..Stored::new_zeroed()
        };
        stored.name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        for (slot, stored) in self.slots.iter().zip(&mut stored.slots) {
            let (state, mark) = match slot.standing {
                Standing::Vacant => (0, 0),
                Standing::InSync => (1, 0),
                Standing::Rebuilding { close_until } => (2, close_until),
                Standing::Dropped { since } => (3, since),
            };
            (stored.token, stored.state) = (slot.token.into_bytes(), U32::new(state));
            (stored.rows, stored.mark) = (slot.rows.into(), U64::new(mark));
            (stored.reserved, stored.reserved_too) = slot.reserved;
        }
        let mut page: [u8; PAGE] = zerocopy::transmute!(stored);
        seal(&mut page, CHECKSUM_AT, &[]);
        page
    }

    /// The superblock at the start of `page`, and the slot of the member that carries it.
    pub(crate) fn decode(page: &[u8]) -> Result<(Self, usize), Flaw> {
        let (stored, _) = Stored::read_from_prefix(page).map_err(|_| Flaw::Blank)?;
        if stored.magic != MAGIC {
            Err(Flaw::Blank)
        } else if stored.kind != KIND {
            Err(Flaw::Foreign)
        } else if !is_sealed(&page[..PAGE], CHECKSUM_AT, &[]) {
            Err(Flaw::Damaged("its checksum is wrong".into()))
        } else if stored.version != VERSION {
            Err(Flaw::Newer(format!("version {}", stored.version)))
        } else if stored.incompatible != 0 {
            Err(Flaw::Newer(format!("incompatible features {:#x}", stored.incompatible)))
        } else {
            stored.interpret().map_err(Flaw::Damaged)
        }
    }
}

impl Stored {
    fn interpret(&self) -> Result<(Superblock, usize), String> {
        let layout = Layout {
            level: match (self.level.get(), u8::try_from(self.parity.get())) {
                (1, Ok(0)) => Level::Stripe,
                (2, Ok(0)) => Level::Concat,
                (3, Ok(0)) => Level::Mirror,
                (4, Ok(parity)) => Level::Parity(parity),
                (level, _) => return Err(format!("no level {level} has parity {}", self.parity)),
            },
            members: self.members.get() as usize,
            block_size: self.block_size.get(),
            strip: self.strip.get(),
            region: self.region.get(),
            log_groups: self.log_groups.get().into(),
            data_offset: self.data_offset.get(),
        };
        layout.check_stored()?;
        let slots = self.slots[..layout.members].iter().map(|slot| slot.interpret(&layout));
        let slots: Vec<Slot> = slots.collect::<Result<_, _>>()?;
        if layout.level != Level::Concat && slots.iter().any(|slot| slot.rows != slots[0].rows) {
            return Err("its members differ in length".into());
        }
        let own_slot = self.own_slot.get() as usize;
        if !slots.get(own_slot).is_some_and(|slot| slot.standing.is_in_use()) {
            return Err(format!("its own slot, {own_slot}, is not in use"));
        }
        let (generation, floor) = (self.generation.get(), self.floor.get());
        if floor >= generation || generation >= 1 << 63 {
            return Err(format!("generation {generation} cannot have the floor {floor}"));
        }
        let name = self.name.split(|&byte| byte == 0).next().unwrap_or_default();
        let superblock = Superblock {
            name: str::from_utf8(name).map_err(|_| "its name is not UTF-8")?.into(),
            uuid: Uuid::from_bytes(self.uuid),
            origin: Uuid::from_bytes(self.origin),
            layout,
            generation,
            floor,
            extensions: Box::new(Extensions {
                compatible: self.compatible.get(),
                read_only: self.read_only.get(),
                reserved: self.reserved,
            }),
            slots,
        };
        Ok((superblock, own_slot))
    }
}

impl StoredSlot {
    fn interpret(&self, layout: &Layout) -> Result<Slot, String> {
        let (rows, mark) = (self.rows.get(), self.mark.get());
        layout.check_rows(rows)?;
        let is_row = mark <= rows && mark.is_multiple_of(layout.strip.max(1));
        let standing = match self.state.get() {
            0 => Standing::Vacant,
            1 => Standing::InSync,
            2 if is_row => Standing::Rebuilding { close_until: mark },
            3 => Standing::Dropped { since: mark },
            state => return Err(format!("a slot has state {state} at {mark}")),
        };
        let reserved = (self.reserved, self.reserved_too);
        Ok(Slot { token: Uuid::from_bytes(self.token), standing, rows, reserved })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A superblock whose fields all differ, laid out from the tables in `docs/raid-format.md`.
    fn page() -> [u8; PAGE] {
        let mut page = [0; PAGE];
        let mut put = |at: usize, bytes: &[u8]| page[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, b"MILLRACERAID");
        put(48, b"the array's UUID");
        put(128, "pööl".as_bytes());
        put(384, b"where it is from");
        for (at, value) in [(16, 1_u32), (80, 4), (84, 5), (88, 2), (92, 3), (96, 4096), (100, 6)] {
            put(at, &value.to_le_bytes());
        }
        let wide = [(24, 7_u64), (32, 8), (64, 11), (72, 10), (104, 16), (112, 64), (120, 512)];
        for (at, value) in wide {
            put(at, &value.to_le_bytes());
        }
        let slots = [(0_u32, 0_u64), (2, 32), (3, 9), (1, 0), (1, 0)];
        for (index, (state, mark)) in slots.into_iter().enumerate() {
            let at = 1024 + 48 * index;
            put(at, &[index as u8 + 1]);
            put(at + 16, &state.to_le_bytes());
            put(at + 24, &160_u64.to_le_bytes());
            put(at + 32, &mark.to_le_bytes());
        }
        let sum = crc32c::crc32c(&page);
        page[20..24].copy_from_slice(&sum.to_le_bytes());
        page
    }

    #[test]
    fn every_field_is_read_and_written_where_version_1_has_it() {
        use Standing::{Dropped, InSync, Rebuilding, Vacant};
        let (superblock, own_slot) = Superblock::decode(&page()).unwrap();
        let Superblock { name, uuid, origin, layout, generation, floor, extensions, slots } =
            &superblock;
        assert_eq!((&**name, *generation, *floor, own_slot), ("pööl", 11, 10, 3));
        assert_eq!(
            [uuid.as_bytes(), origin.as_bytes()],
            [b"the array's UUID", b"where it is from"]
        );
        assert_eq!((extensions.compatible, extensions.read_only), (7, 8));
        let expected = Layout {
            level: Level::Parity(2),
            members: 5,
            block_size: 4096,
            strip: 16,
            region: 64,
            log_groups: 6,
            data_offset: 512,
        };
        assert_eq!(*layout, expected);
        let standings =
            [Vacant, Rebuilding { close_until: 32 }, Dropped { since: 9 }, InSync, InSync];
        for ((slot, standing), token) in slots.iter().zip(standings).zip(1..) {
            assert_eq!(
                (slot.token.as_bytes()[0], slot.standing, slot.rows),
                (token, standing, 160)
            );
        }
        assert_eq!(superblock.encode(own_slot), page());
    }
}

//! Where everything lies on the members. A row is a block's number within a member's data area.

use std::ops::Range;

use crate::format::{LOG_START, MAX_MEMBERS, MAX_REGIONS, PAGE};
use crate::options::{CreateOptions, Level};

const MIB: u64 = 1 << 20;
pub(crate) const MAX_PARITY: u8 = 8;
const MAX_LOG_GROUPS: u64 = 256;
/// What a mirror repairs at once.
const MIRROR_BAND: u64 = 256 << 10;
/// A new bitmap leaves room for members to grow this many times over.
const HEADROOM: u64 = 8;

/// What never changes about an array. Sizes are in blocks unless their name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) level: Level,
    pub(crate) members: usize,
    pub(crate) block_size: u32,
    /// Zero for a mirror.
    pub(crate) strip: u64,
    /// The rows that one bit of the bitmap stands for; zero without a bitmap.
    pub(crate) region: u64,
    pub(crate) log_groups: u64,
    /// Zero without a superblock.
    pub(crate) data_offset: u64,
}

impl Layout {
    /// The layout of a new array, whose smallest member has `smallest` blocks.
    pub(crate) fn plan(
        options: &CreateOptions,
        members: usize,
        block_size: u32,
        smallest: u64,
    ) -> Result<Self, String> {
        let (level, block) = (options.level, u64::from(block_size));
        let strip_size = match (level, options.strip_size) {
            (Level::Mirror, size) => size.unwrap_or(0),
            (_, size) => size.unwrap_or(64 << 10),
        };
        if strip_size % block != 0 {
            return Err(format!("a strip of {strip_size} bytes is not whole blocks of {block}"));
        }
        let (strip, region, log_groups, data_offset) = (strip_size / block, 0, 0, 0);
        let mut layout =
            Self { level, members, block_size, strip, region, log_groups, data_offset };
        layout.check_shape()?;
        if !options.superblock {
            return match level {
                Level::Parity(_) => Err("parity needs a superblock".into()),
                _ => Ok(layout),
            };
        }
        if layout.is_redundant() {
            let wanted = (options.region_size.min(1 << 50) / block).max(strip);
            let least = smallest.div_ceil(MAX_REGIONS as u64 / HEADROOM);
            layout.region = wanted.max(least).next_power_of_two();
        }
        if let Level::Parity(parity) = level {
            let room = (smallest / 32).min(64 * MIB / block);
            let group = u64::from(parity) * (layout.page() + strip);
            layout.log_groups = (room / group).clamp(1, MAX_LOG_GROUPS);
        }
        layout.data_offset = layout.metadata_end().next_multiple_of(MIB / block);
        Ok(layout)
    }

    fn check_shape(&self) -> Result<(), String> {
        let Self { level, members, block_size, strip, .. } = *self;
        let largest = if matches!(level, Level::Parity(_)) { MIB } else { 1024 * MIB };
        let strip_size = strip.saturating_mul(block_size.into());
        match level {
            _ if !block_size.is_power_of_two() || !(512..=65_536).contains(&block_size) => {
                Err(format!("no disk has blocks of {block_size} bytes"))
            }
            _ if !(1..=MAX_MEMBERS).contains(&members) => {
                Err(format!("it can have 1 to {MAX_MEMBERS} members, not {members}"))
            }
            Level::Parity(parity) if !(1..=MAX_PARITY).contains(&parity) => {
                Err(format!("it can have 1 to {MAX_PARITY} parity members, not {parity}"))
            }
            Level::Parity(parity) if members < usize::from(parity) + 2 => Err(format!(
                "with {parity} for parity it needs at least {} members, not {members}",
                parity + 2
            )),
            Level::Mirror if strip == 0 => Ok(()),
            Level::Mirror => Err("a mirror has no strips".into()),
            _ if !strip.is_power_of_two() || strip_size > largest => Err(format!(
                "its strip size, {strip_size}, is not a power of two from {block_size} to {largest}"
            )),
            _ => Ok(()),
        }
    }

    /// Checks a layout that was read from a superblock.
    pub(crate) fn check_stored(&self) -> Result<(), String> {
        self.check_shape()?;
        let region_fits = match self.is_redundant() {
            true => self.region.is_power_of_two() && (self.strip..=1 << 56).contains(&self.region),
            false => self.region == 0,
        };
        let log_fits = match self.level {
            Level::Parity(_) => (1..=MAX_LOG_GROUPS).contains(&self.log_groups),
            _ => self.log_groups == 0,
        };
        if region_fits && log_fits && (self.metadata_end()..1 << 40).contains(&self.data_offset) {
            Ok(())
        } else {
            Err("its bitmap, log or data area is out of place".into())
        }
    }

    /// Checks the length of a member's data area.
    pub(crate) fn check_rows(&self, rows: u64) -> Result<(), String> {
        let most = match self.region {
            0 => u64::MAX,
            region => region.saturating_mul(MAX_REGIONS as u64),
        };
        let most = most.min((i64::MAX as u64 / self.members as u64) >> self.block_shift());
        if rows == 0 || rows > most || !rows.is_multiple_of(self.strip.max(1)) {
            return Err(format!(
                "a member can hold 1 to {most} blocks in whole strips, not {rows}"
            ));
        }
        Ok(())
    }

    /// The rows that a member of `blocks` blocks has room for.
    pub(crate) fn rows_in(&self, blocks: u64) -> u64 {
        let strip = self.strip.max(1);
        blocks.saturating_sub(self.data_offset) / strip * strip
    }

    pub(crate) fn is_redundant(&self) -> bool {
        matches!(self.level, Level::Mirror | Level::Parity(_))
    }

    /// The members' worth of data that it holds, which is also how many it needs.
    #[inline]
    pub(crate) fn data_columns(&self) -> usize {
        match self.level {
            Level::Stripe | Level::Concat => self.members,
            Level::Mirror => 1,
            Level::Parity(parity) => self.members - usize::from(parity),
        }
    }

    #[inline]
    pub(crate) fn block_shift(&self) -> u32 {
        self.block_size.trailing_zeros()
    }

    #[inline]
    pub(crate) fn bytes(&self, blocks: u64) -> usize {
        (blocks << self.block_shift()) as usize
    }

    /// The blocks that a superblock, a bitmap or a log record's header takes.
    pub(crate) fn page(&self) -> u64 {
        (PAGE as u64 >> self.block_shift()).max(1)
    }

    /// The most rows that are read and repaired together. They start at a multiple of this, or later.
    pub(crate) fn band(&self) -> u64 {
        if self.strip == 0 { MIRROR_BAND >> self.block_shift() } else { self.strip }
    }

    /// The number of the strip that `block`, of the array or of a member, lies in.
    #[inline]
    pub(crate) fn strip_of(&self, block: u64) -> u64 {
        block >> self.strip.trailing_zeros()
    }

    /// The column and the row of block `lba` of a stripe or a parity array.
    #[inline]
    pub(crate) fn locate(&self, lba: u64) -> (usize, u64) {
        let (strip, columns) = (self.strip_of(lba), self.data_columns() as u64);
        ((strip % columns) as usize, strip / columns * self.strip + (lba & (self.strip - 1)))
    }

    /// The block of a mirror or parity array that lies in data column `column` at `row`.
    pub(crate) fn block(&self, column: usize, row: u64) -> u64 {
        let strip = self.strip.max(1);
        (row / strip * self.data_columns() as u64 + column as u64) * strip + row % strip
    }

    /// The slot that holds `column` at `row`.
    #[inline]
    pub(crate) fn slot(&self, row: u64, column: usize) -> usize {
        let Level::Parity(parity) = self.level else { return column };
        let (n, k, m) = (self.members, self.data_columns(), usize::from(parity));
        let wrap = |slot| if slot >= n { slot - n } else { slot };
        let first_parity = wrap(k + n - (self.strip_of(row) % n as u64) as usize);
        match column.checked_sub(k) {
            Some(parity) => wrap(first_parity + parity),
            None if first_parity > k => column + first_parity - k,
            None if column >= first_parity => column + m,
            None => column,
        }
    }

    pub(crate) fn log_entries(&self) -> usize {
        self.members * self.log_groups as usize
    }

    /// The log entry of the stripe at `row`.
    pub(crate) fn log_entry(&self, row: u64) -> usize {
        (self.strip_of(row) % self.log_entries() as u64) as usize
    }

    /// The first block of the record of `entry` for parity column `column`.
    pub(crate) fn record(&self, entry: usize, column: usize) -> u64 {
        let (k, group) = (self.data_columns(), entry / self.members);
        self.nth_record((group * (self.members - k) + column - k) as u64)
    }

    fn metadata_end(&self) -> u64 {
        self.nth_record(self.log_groups * (self.members - self.data_columns()) as u64)
    }

    fn nth_record(&self, nth: u64) -> u64 {
        (LOG_START >> self.block_shift()) + nth * (self.page() + self.strip)
    }
}

/// Cuts `blocks` at each multiple of `unit`.
pub(crate) fn cut(blocks: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    let units = blocks.start / unit..blocks.end.div_ceil(unit);
    units.map(move |nth| (nth * unit).max(blocks.start)..((nth + 1) * unit).min(blocks.end))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(members: usize, parity: u8, stripe: u64) -> Vec<usize> {
        let options = CreateOptions::new(Level::Parity(parity));
        let layout = Layout::plan(&options, members, 512, 1 << 20).unwrap();
        (0..members).map(|column| layout.slot(stripe * layout.strip + 3, column)).collect()
    }

    #[test]
    fn log_records_lie_as_the_format_says() {
        for (block_size, header_kib) in [(512, 4), (4096, 4), (16_384, 16)] {
            let options = CreateOptions::new(Level::Parity(2));
            let layout = Layout::plan(&options, 6, block_size, 1 << 20).unwrap();
            let layout = Layout { log_groups: 3, ..layout };
            // With 18 entries, stripe 31 has entry 13, whose second parity has record 5.
            let entry = layout.log_entry(31 * layout.strip);
            let kib = layout.bytes(layout.record(entry, 5)) >> 10;
            assert_eq!((entry, kib), (13, 192 + 5 * (header_kib + 64)));
        }
    }

    #[test]
    fn columns_lie_as_the_format_says() {
        assert_eq!(slots(6, 2, 0), [0, 1, 2, 3, 4, 5]);
        assert_eq!(slots(6, 2, 1), [0, 1, 2, 5, 3, 4]);
        assert_eq!(slots(6, 2, 4), [2, 3, 4, 5, 0, 1]);
        assert_eq!(slots(6, 2, 5), [1, 2, 3, 4, 5, 0]);
        for (n, m) in [(3, 1), (5, 1), (7, 3), (10, 8), (64, 8)] {
            for stripe in 0..2 * n {
                let parity = (0..m).map(|j| (3 * n - m + j - stripe) % n).collect::<Vec<_>>();
                let data = (0..n).filter(|slot| !parity.contains(slot));
                let expected: Vec<_> = data.chain(parity.clone()).collect();
                assert_eq!(slots(n, m as u8, stripe as u64), expected);
            }
        }
    }
}

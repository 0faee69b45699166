//! The order of writes that makes a commit atomic.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::format::Mark;

/// A file, or in tests one that fails and loses power.
pub(super) trait Medium {
    fn write(&mut self, offset: u64, text: &str) -> io::Result<()>;
    fn cut(&mut self, len: u64) -> io::Result<()>;
    fn sync(&mut self) -> io::Result<()>;
}

impl Medium for File {
    fn write(&mut self, offset: u64, text: &str) -> io::Result<()> {
        self.write_all_at(text.as_bytes(), offset)
    }

    fn cut(&mut self, len: u64) -> io::Result<()> {
        self.set_len(len)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}

#[derive(Debug)]
pub(super) struct Log<M> {
    file: M,
    end: Mark,
    health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Health {
    Clean,
    /// Part of a commit may follow the end.
    Torn,
    /// What the media hold is unknown.
    Doubtful,
}

impl<M: Medium> Log<M> {
    pub(super) fn new(file: M, end: Mark, file_len: u64) -> Self {
        Self { file, end, health: if file_len > end.len { Health::Torn } else { Health::Clean } }
    }

    pub(super) fn file(&self) -> &M {
        &self.file
    }

    pub(super) fn len(&self) -> u64 {
        self.end.len
    }

    /// Whether the file must be replaced before the next commit.
    pub(super) fn is_doubtful(&self) -> bool {
        self.health == Health::Doubtful
    }

    pub(super) fn append(&mut self, commit: &str) -> io::Result<()> {
        if self.health == Health::Torn {
            self.file.cut(self.end.len)?;
        }
        let (line, end) = self.end.line(commit);
        self.health = Health::Torn;
        self.file.write(self.end.len, &line)?;
        self.health = Health::Doubtful;
        self.file.sync()?;
        // The header lies within one sector, which a device writes whole or not at all.
        if let Err(cause) = self.file.write(0, &end.header()).and_then(|()| self.file.sync()) {
            // The caller is told that the commit failed, so the next start should not find it.
            let _ = self.file.write(0, &self.end.header()).and_then(|()| self.file.sync());
            return Err(cause);
        }
        (self.end, self.health) = (end, Health::Clean);
        Ok(())
    }
}

//! Packets that are stopped in software, because the device would halt the queue over them.

/// Why a transmit queue freed a packet instead of sending it. The message names the cause and the
/// remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Refusal(pub(super) Reason);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Reason {
    #[error("a frame of {len} bytes is shorter than the device's least, 17; pad it")]
    TooShort { len: usize },
    /// It, or each frame cut from it, is longer than the port allows.
    #[error("a frame of {len} bytes is longer than the port's most, {max}; raise the MTU")]
    TooLong {
        /// The frame's length, with any inserted tag and without its check sequence.
        len: usize,
        max: u16,
    },
    #[error("it asks for {offload}, which is off; turn that on when opening the port")]
    OffloadOff { offload: &'static str },
    #[error("it asks for a checksum or segmentation, but {problem}")]
    Headers { problem: &'static str },
    #[error("an MSS of {mss} is outside the device's range; choose from 64 to 9668")]
    SegmentSize { mss: u16 },
    #[error("{len} bytes of payload are more than the device segments, 262143; split the packet")]
    Payload { len: usize },
    /// Even packed into the port's buffers, one frame would come from more than eight.
    #[error("a frame would come from more than 8 buffers; use a pool with larger ones")]
    TooManyBuffers,
    /// Even packed into the port's buffers, it needs more descriptors than the ring can free.
    #[error("it needs {needed} descriptors, and the ring can give {max}; use a larger ring")]
    RingTooSmall { needed: usize, max: usize },
}

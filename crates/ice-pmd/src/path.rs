//! Which data path a queue takes, and why.

use std::fmt;

use crate::ring::RingError;

/// The width of the code that reads and writes descriptors. All give the same packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Path {
    /// One descriptor at a time, on any processor.
    Scalar,
    /// 128-bit registers, with SSE4.2.
    Sse,
    /// 256-bit registers.
    Avx2,
    /// 512-bit registers, with AVX-512F and AVX-512BW.
    Avx512,
}

impl Path {
    /// Every path, from the narrowest.
    pub const ALL: &[Self] = &[Self::Scalar, Self::Sse, Self::Avx2, Self::Avx512];

    /// The width of its registers, as `--force-max-simd-bitwidth` spells it.
    pub fn bits(self) -> u16 {
        64 << self as u16
    }

    /// Whether this processor can run it.
    pub fn is_supported(self) -> bool {
        self <= Processor::this().widest
    }

    fn instructions(self) -> &'static str {
        match self {
            Self::Scalar => "scalar code",
            Self::Sse => "SSE4.2",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512",
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Scalar => "scalar",
            Self::Sse => "sse",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

/// The work that packets may ask of the device as it sends them. A packet that asks for more is
/// refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offloads {
    /// IPv4, TCP, UDP and SCTP checksums.
    pub tx_checksums: bool,
    /// Insertion of a VLAN tag.
    pub tx_vlan: bool,
    /// TCP segmentation.
    pub tso: bool,
}

/// A path, with the reason for it in words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathChoice {
    path: Path,
    reason: String,
}

impl PathChoice {
    /// The path that was chosen.
    pub fn path(&self) -> Path {
        self.path
    }

    /// Why no wider one was, as a clause that follows "because".
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for PathChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, because {}", self.path, self.reason)
    }
}

#[derive(Clone, Copy)]
struct Processor {
    widest: Path,
    /// Before Ice Lake, any 512-bit instruction slows the whole core down.
    slowed_by_avx512: bool,
}

impl Processor {
    #[cfg(target_arch = "x86_64")]
    fn this() -> Self {
        use std::arch::is_x86_feature_detected as has;
        let steps = [has!("sse4.2"), has!("avx2"), has!("avx512f") && has!("avx512bw")];
        let widest = Path::ALL[steps.iter().take_while(|&&step| step).count()];
        Self { widest, slowed_by_avx512: !has!("avx512vbmi2") }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn this() -> Self {
        Self { widest: Path::Scalar, slowed_by_avx512: false }
    }

    /// `scalar_need` is something asked for that only scalar code does.
    fn choose(
        self,
        max_bits: Option<u16>,
        scalar_need: Option<&str>,
    ) -> Result<PathChoice, RingError> {
        let with_bits = |bits| {
            let path = Path::ALL.iter().copied().find(|path| path.bits() == bits);
            path.ok_or(RingError::SimdWidth { bits })
        };
        let (path, reason) = match (max_bits.map(with_bits).transpose()?, scalar_need) {
            (_, Some(need)) => (Path::Scalar, format!("{need}, which only scalar code handles")),
            (Some(limit), _) if limit <= self.widest && limit < Path::Avx512 => {
                (limit, format!("the SIMD width is limited to {} bits", limit.bits()))
            }
            (None, _) if self.widest == Path::Avx512 && self.slowed_by_avx512 => {
                let reason =
                    "AVX-512 lowers this processor's clock (a SIMD width of 512 forces it)";
                (Path::Avx2, reason.to_owned())
            }
            _ => match Path::ALL.get(self.widest as usize + 1) {
                Some(wider) => {
                    (self.widest, format!("this processor has no {}", wider.instructions()))
                }
                None => (self.widest, "this processor has AVX-512".to_owned()),
            },
        };
        Ok(PathChoice { path, reason })
    }
}

/// The path for receiving. `scattered` says that a frame may be longer than a buffer.
pub(crate) fn choose_rx(
    max_simd_bits: Option<u16>,
    scattered: bool,
) -> Result<PathChoice, RingError> {
    let need = scattered.then_some("a frame may span several buffers");
    Processor::this().choose(max_simd_bits, need)
}

/// The path for sending.
pub(crate) fn choose_tx(
    max_simd_bits: Option<u16>,
    offloads: Offloads,
) -> Result<PathChoice, RingError> {
    let needs = [
        (offloads.tso, "TCP segmentation is on"),
        (offloads.tx_checksums, "Tx checksum offload is on"),
        (offloads.tx_vlan, "VLAN insertion is on"),
    ];
    let need = needs.into_iter().find_map(|(on, need)| on.then_some(need));
    Processor::this().choose(max_simd_bits, need)
}

#[cfg(test)]
mod tests {
    use super::Path::*;
    use super::*;

    #[test]
    fn the_choice_names_what_kept_it_from_a_wider_path() {
        for (widest, slowed_by_avx512, bits, expected) in [
            (Avx512, false, None, "avx512, because this processor has AVX-512"),
            (Avx512, true, Some(512), "avx512, because this processor has AVX-512"),
            (Avx512, true, None, "avx2, because AVX-512 lowers this processor's clock"),
            (Avx512, false, Some(256), "avx2, because the SIMD width is limited to 256 bits"),
            (Avx2, true, Some(512), "avx2, because this processor has no AVX-512"),
            (Avx2, true, Some(128), "sse, because the SIMD width is limited to 128 bits"),
            (Avx2, true, Some(64), "scalar, because the SIMD width is limited to 64 bits"),
            (Sse, true, None, "sse, because this processor has no AVX2"),
            (Scalar, true, Some(256), "scalar, because this processor has no SSE4.2"),
        ] {
            let choice = Processor { widest, slowed_by_avx512 }.choose(bits, None).unwrap();
            assert!(choice.to_string().starts_with(expected), "{choice}");
        }
    }

    #[test]
    fn offloads_and_scattered_frames_choose_scalar_code() {
        let tso = choose_tx(Some(512), Offloads { tso: true, ..Offloads::default() }).unwrap();
        assert!(tso.to_string().starts_with("scalar, because TCP segmentation is on"));
        assert_eq!(choose_rx(None, true).unwrap().path(), Scalar);
    }

    #[test]
    fn a_width_that_no_path_has_is_refused() {
        let error = choose_rx(Some(100), true).unwrap_err();
        assert!(error.to_string().contains("100 bits"), "{error}");
    }
}

//! The three shapes that the specifications' tables take.
//!
//! A field's `pub` comes from the caller. Written here, it would make zerocopy's generated marker
//! types look like ours and trip `missing_debug_implementations`.

/// Declares a layout with its size and each field's byte offset, all checked at compile time.
///
/// Reserved fields are public too, or other crates could not write `..Default::default()`.
macro_rules! layout {
    (
        $(#[$meta:meta])*
        pub struct $name:ident [$size:literal] {
            $($(#[$field_meta:meta])* $offset:literal => $vis:vis $field:ident: $ty:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Unaligned)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name {
            $(
                $(#[$field_meta])*
                #[doc = concat!("\n\nAt byte ", $offset, ".")]
                $vis $field: $ty,
            )*
        }

        impl $name {
            /// The size on the wire, in bytes.
            pub const SIZE: usize = $size;
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(core::mem::offset_of!($name, $field) == $offset);)*
        };
    };
}

/// Declares a one-byte enumeration that holds any value and names the known ones in `Debug`.
macro_rules! open_enum {
    (
        $(#[$meta:meta])*
        $vis:vis enum $name:ident {
            $($(#[$value_meta:meta])* $known:ident = $value:literal,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Unaligned)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(transparent)]
        $vis struct $name($vis u8);

        impl $name {
            $(
                $(#[$value_meta])*
                #[doc = concat!("\n\nValue ", stringify!($value), ".")]
                pub const $known: Self = Self($value);
            )*

            /// Wraps a raw value. With `into_bits`, this lets the type be part of a bit field.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The raw value.
            #[inline]
            pub const fn into_bits(self) -> u8 {
                self.0
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$known => f.write_str(stringify!($known)),)*
                    Self(other) => write!(f, "{}({other:#04x})", stringify!($name)),
                }
            }
        }
    };
}

/// Declares a module of masks for one field.
macro_rules! masks {
    (
        $(#[$meta:meta])*
        pub mod $name:ident: $ty:ty {
            $($(#[$mask_meta:meta])* $mask:ident = $value:expr,)*
        }
    ) => {
        $(#[$meta])*
        pub mod $name {
            $($(#[$mask_meta])* pub const $mask: $ty = $value;)*
        }
    };
}

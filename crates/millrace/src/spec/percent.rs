//! Names and paths in which `%` and two hexadecimal digits stand for any byte.

use std::fmt::Write;

use crate::error::{ParseSpecError, refuse};

/// `text` as the value of an option.
pub fn escape(text: &str) -> String {
    text.chars().fold(String::new(), |mut escaped, own| {
        match own {
            '%' | '&' | '?' | '@' => write!(escaped, "%{:02X}", own as u8),
            _ => write!(escaped, "{own}"),
        }
        .expect("a string takes any text");
        escaped
    })
}

/// The reverse of [`escape`].
pub fn unescape(text: &str) -> Result<String, ParseSpecError> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let digits = piece.get(..2).filter(|digits| !digits.starts_with('+'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].iter().chain(&piece.as_bytes()[2..])),
            None => refuse!("a % lacks its two hexadecimal digits; write %25 for the sign itself"),
        }
    }
    match String::from_utf8(bytes) {
        // A saved spelling has it without the escapes.
        Ok(text) if !text.contains('\0') => super::check_for_secret(&text).map(|()| text),
        _ => refuse!("a name or a path must be UTF-8, without NUL"),
    }
}

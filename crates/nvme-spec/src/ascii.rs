//! Text fields that are left-justified ASCII, padded with spaces.

/// Makes a field from `text`, cut to fit, with `?` for each character that is not printable ASCII.
///
/// Check text that identifies something with [`fits`] first.
pub fn pad<const N: usize>(text: &str) -> [u8; N] {
    let mut field = [b' '; N];
    for (byte, character) in field.iter_mut().zip(text.chars()) {
        *byte = u8::try_from(character).ok().filter(printable).unwrap_or(b'?');
    }
    field
}

/// Whether a field of `len` bytes holds `text` unaltered.
pub fn fits(text: &str, len: usize) -> bool {
    text.len() <= len && text.as_bytes().iter().all(printable)
}

/// A field's text, without the spaces around it.
///
/// The text ends at the first byte that is not printable ASCII. Some controllers pad with NULs, and
/// none should get to send control codes to a terminal.
pub fn trim(field: &[u8]) -> &str {
    let text = field.split(|byte| !printable(byte)).next().unwrap_or_default();
    str::from_utf8(text).unwrap_or_default().trim_ascii()
}

fn printable(byte: &u8) -> bool {
    (b' '..=b'~').contains(byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_padded_cut_and_made_printable() {
        assert_eq!(pad("4420"), *b"4420  ");
        assert_eq!(pad("né\tmore"), *b"n??m");
        assert!(fits("4420", 4) && !fits("44200", 4) && !fits("é", 4));
    }

    #[test]
    fn spaces_nuls_and_control_codes_are_trimmed() {
        assert_eq!(trim(b" a b  "), "a b");
        assert_eq!(trim(b"4420\0old"), "4420");
        assert_eq!(trim(b"x \x1b[2J\xff"), "x");
    }
}

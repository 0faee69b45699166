//! Methods about log.

use super::Method;

pub(super) const METHODS: &[Method] = &[];

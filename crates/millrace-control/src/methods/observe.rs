//! Methods about observe.

use super::Method;

pub(super) const METHODS: &[Method] = &[];

//! Pooled I/O memory under one budget.

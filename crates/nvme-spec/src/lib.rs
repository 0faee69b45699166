//! NVMe and NVMe over Fabrics wire layouts and status codes.

//! Packets, pools and ports, through the public interface.

mod null;
mod own_port;
mod packet;
mod pool;

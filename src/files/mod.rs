//! Reading and writing files, noticing when they change, and keeping calls that may hang off the
//! runtime.

pub mod blocking;
pub mod channel;
pub mod config;
pub mod dir;
pub mod read;
pub mod root;
pub mod saved_config;
pub mod state;
pub mod watch;
pub mod write;
pub mod yaml;

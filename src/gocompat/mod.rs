//! Code that exists only to agree with Go. Users' rules and configs were written for Go programs,
//! and must mean the same here.

pub mod duration;
pub mod no_proxy;
pub mod pattern;
pub mod template;
pub mod yaml_scalar;

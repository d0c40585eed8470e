//! Why a rule neither matched nor missed.

#[derive(Clone, Debug)]
pub enum Stop {
    /// It is sound, and the node has data that it cannot use. It gives nothing there, as in NFD.
    UnusableData(String),
    /// It has a mistake, so nobody can tell what it is meant to give.
    Broken(String),
    /// It reads something that is unknown.
    Unknown(String),
}

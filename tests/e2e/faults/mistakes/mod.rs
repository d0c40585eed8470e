//! The faults that people cause. Each makes a mistake, leaves it in place until nodemark has acted
//! on it, and then undoes it.

mod configs;
mod node_names;
mod rules;
mod state;

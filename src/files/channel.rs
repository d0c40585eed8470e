//! A helper for `watch` channels.

use tokio::sync::watch;

/// Receivers wake only if `value` differs from the last.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|last| std::mem::replace(last, value) != *last);
}

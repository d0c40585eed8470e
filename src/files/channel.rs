//! A helper for `watch` channels.

use tokio::sync::watch;

/// Sends `value`, and wakes the receivers only if it differs from the last one.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|last| std::mem::replace(last, value) != *last);
}

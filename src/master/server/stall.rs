//! Ends a call whose request stalls in the middle of a message, because the part that has arrived
//! occupies memory until the rest does.

use std::time::Duration;

use axum::body::Body;
use futures::{StreamExt, stream};
use tokio::time::timeout;
use tonic::Status;

const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The length of the prefix of a gRPC message: a compression flag, then the length in four bytes.
const PREFIX_BYTES: u8 = 5;

/// Wraps `body` so that a read fails if no data arrives for [`STALL_TIMEOUT`].
pub fn timeout_unary(body: Body) -> Body {
    with_timeout(body, false)
}

/// As [`timeout_unary`], but the body may be idle for any time between two messages.
pub fn timeout_streaming(body: Body) -> Body {
    with_timeout(body, true)
}

fn with_timeout(body: Body, may_idle: bool) -> Body {
    let start = (body.into_data_stream(), MessageProgress::default());
    let chunks = stream::try_unfold(start, move |(mut body, mut progress)| async move {
        let chunk = if may_idle && progress.prefix_bytes == 0 {
            body.next().await
        } else {
            let stalled =
                |_| Status::deadline_exceeded(format!("the request stalled for {STALL_TIMEOUT:?}"));
            let chunk = Box::pin(timeout(STALL_TIMEOUT, body.next())).await;
            chunk.map_err(stalled)?
        };
        let chunk = (chunk.transpose()).map_err(|error| Status::from_error(error.into_inner()))?;
        Ok::<_, Status>(chunk.map(|chunk| {
            progress.advance(&chunk);
            (chunk, (body, progress))
        }))
    });
    Body::from_stream(chunks)
}

/// Follows gRPC's framing to know how much of the current message has arrived.
#[derive(Default)]
struct MessageProgress {
    /// How many bytes of the prefix have arrived. It is 0 between messages.
    prefix_bytes: u8,
    /// The length that has been read so far, and once the prefix is complete, how many bytes of the
    /// message are still missing.
    remaining: usize,
}

impl MessageProgress {
    fn advance(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.prefix_bytes == PREFIX_BYTES {
                let taken = self.remaining.min(bytes.len());
                (self.remaining, bytes) = (self.remaining - taken, &bytes[taken..]);
            } else {
                if self.prefix_bytes > 0 {
                    self.remaining = self.remaining << 8 | usize::from(byte);
                }
                (self.prefix_bytes, bytes) = (self.prefix_bytes + 1, rest);
            }
            if self.prefix_bytes == PREFIX_BYTES && self.remaining == 0 {
                self.prefix_bytes = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_may_be_idle_only_between_messages() {
        let messages = [
            &[0; 5][..],
            &[1, 0, 0, 1, 2],
            &[7; 258],
            &[0, 0, 0, 0, 1, 0],
        ]
        .concat();
        for (sent, chunk) in (0..=messages.len()).zip([1, 3, 1000].into_iter().cycle()) {
            let chunks: Vec<_> = messages[..sent].chunks(chunk).map(Vec::from).collect();
            let chunks = stream::iter(chunks).chain(stream::pending());
            let body = timeout_streaming(Body::from_stream(chunks.map(Ok::<_, Infallible>)));
            let ended = timeout(10 * STALL_TIMEOUT, axum::body::to_bytes(body, usize::MAX)).await;
            assert_eq!(ended.is_err(), [0, 5, 268, 274].contains(&sent), "{sent}");
        }
    }
}

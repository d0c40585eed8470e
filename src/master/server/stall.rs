//! Ends a call whose message stops half way, since what has come of it takes memory meanwhile.

use std::time::Duration;

use axum::body::Body;
use futures::{StreamExt, stream};
use tokio::time::timeout;
use tonic::Status;

const STALL: Duration = Duration::from_secs(10);
/// Before each message of gRPC: a flag, and its length in four bytes.
const PREFIX_BYTES: u8 = 5;

/// `body`, which fails if it is read for [`STALL`] and nothing comes.
pub fn bound_call(body: Body) -> Body {
    bound(body, false)
}

/// As [`bound_call`], but between messages it may be quiet for ever.
pub fn bound_stream(body: Body) -> Body {
    bound(body, true)
}

fn bound(body: Body, may_rest: bool) -> Body {
    let start = (body.into_data_stream(), Place::default());
    let chunks = stream::try_unfold(start, move |(mut body, mut place)| async move {
        let chunk = if may_rest && place.prefix == 0 {
            body.next().await
        } else {
            let stalled =
                |_| Status::deadline_exceeded(format!("the request stalled for {STALL:?}"));
            let chunk = Box::pin(timeout(STALL, body.next())).await;
            chunk.map_err(stalled)?
        };
        let chunk = (chunk.transpose()).map_err(|error| Status::from_error(error.into_inner()))?;
        Ok::<_, Status>(chunk.map(|chunk| {
            place.advance(&chunk);
            (chunk, (body, place))
        }))
    });
    Body::from_stream(chunks)
}

/// How far a message has come.
#[derive(Default)]
struct Place {
    /// The bytes of its prefix that have been seen.
    prefix: u8,
    /// Once those are whole, the bytes that it still lacks.
    left: usize,
}

impl Place {
    fn advance(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.prefix == PREFIX_BYTES {
                let taken = self.left.min(bytes.len());
                (self.left, bytes) = (self.left - taken, &bytes[taken..]);
            } else {
                if self.prefix > 0 {
                    self.left = self.left << 8 | usize::from(byte);
                }
                (self.prefix, bytes) = (self.prefix + 1, rest);
            }
            if self.prefix == PREFIX_BYTES && self.left == 0 {
                self.prefix = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_may_be_quiet_between_messages_and_nowhere_else() {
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
            let body = bound_stream(Body::from_stream(chunks.map(Ok::<_, Infallible>)));
            let ended = timeout(10 * STALL, axum::body::to_bytes(body, usize::MAX)).await;
            assert_eq!(ended.is_err(), [0, 5, 268, 274].contains(&sent), "{sent}");
        }
    }
}

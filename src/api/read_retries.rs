//! Sends a read again when the API server asks for that, as client-go does.
//!
//! Writes are never sent again here: the work queue retries them, from newer inputs.

use std::{cell::Cell, error::Error, io, iter::successors, pin::pin, time::Duration};

use http::{HeaderMap, Method, Request, Response, StatusCode, header::RETRY_AFTER};
use kube::{Client, client::Body};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::debug;

use super::client::AllowSlowAnswer;
use crate::queue::{Backoff, MAX_RETRY_AFTER};

/// How often a refused read is sent again.
const RETRIES: u32 = 10;
/// How often a read is sent again after its connection broke. Each try takes another connection.
const RETRIES_IF_BROKEN: u32 = 2;
/// The last segments of the paths to which a POST stores nothing.
const POSTS_THAT_READ: [&str; 4] = [
    "selfsubjectreviews",
    "subjectaccessreviews",
    "token",
    "tokenreviews",
];

tokio::task_local! {
    /// The sum of the waits between tries, within the current [`timeout_without_waits`].
    static WAITED: Cell<Duration>;
}

/// Returns a client that sends its requests through `client`, and retries those that only read.
pub fn retrying(client: Client) -> Client {
    let (namespace, valid_until) = (client.default_namespace().to_owned(), *client.valid_until());
    let service = tower::service_fn(move |request| send(client.clone(), request));
    Client::new(service, namespace).with_valid_until(valid_until)
}

/// Runs `call` for at most `limit`, not counting the time that it waits between tries. Returns
/// `None` if it takes longer.
pub async fn timeout_without_waits<T>(limit: Duration, call: impl Future<Output = T>) -> Option<T> {
    let started = Instant::now();
    let deadline = move || started + limit + WAITED.with(Cell::get);
    let run = async {
        let mut call = pin!(call);
        while Instant::now() < deadline() {
            if let Ok(output) = timeout_at(deadline(), &mut call).await {
                return Some(output);
            }
        }
        None
    };
    WAITED.scope(Cell::default(), run).await
}

/// The delay that a response's `Retry-After` header asks for.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds))
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    if !is_read(&request) {
        return client.send(request).await;
    }
    let (head, body) = request.into_parts();
    let mut request = Request::from_parts(head, body.collect_bytes().await?);
    let mut retries = 0;
    loop {
        let result = client.send(request.clone().map(Body::from)).await;
        let Some(delay) = retry_delay(&result, retries) else {
            return result;
        };
        if result.is_err_and(|error| causes(&error).any(is_timeout)) {
            request.extensions_mut().insert(AllowSlowAnswer);
        }
        debug!(path = request.uri().path(), ?delay, "a read is sent again");
        // This fails only if the caller has set no timeout, and then there is none to extend.
        let _ = WAITED.try_with(|waited| waited.update(|sum| sum + delay));
        sleep(delay).await;
        retries += 1;
    }
}

fn is_read<B>(request: &Request<B>) -> bool {
    let last_segment = request.uri().path().rsplit('/').next().unwrap_or_default();
    request.method() == Method::GET
        || (request.method() == Method::POST && POSTS_THAT_READ.contains(&last_segment))
}

/// How long to wait before the next try of a read that has had `retries`; `None` if `result` is
/// final.
fn retry_delay<B>(result: &kube::Result<Response<B>>, retries: u32) -> Option<Duration> {
    let backoff = Backoff::RECONNECT.delay(retries);
    let response = match result {
        Ok(response) => response,
        Err(error) => return (retries < RETRIES_IF_BROKEN && is_broken(error)).then_some(backoff),
    };
    let (status, asked) = (response.status(), retry_after(response.headers()));
    let is_refused =
        status == StatusCode::TOO_MANY_REQUESTS || (status.is_server_error() && asked.is_some());
    // With `Retry-After: 0`, the backoff keeps the tries from coming all at once.
    let asked = asked.filter(|asked| !asked.is_zero());
    (is_refused && retries < RETRIES).then(|| asked.unwrap_or(backoff).min(MAX_RETRY_AFTER))
}

/// Whether an open connection failed or fell silent, which is not the case if none could be made.
fn is_broken(error: &kube::Error) -> bool {
    causes(error).any(|cause| cause.is::<hyper::Error>() || is_timeout(cause))
}

fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    (error.downcast_ref::<io::Error>()).is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
}

fn causes(error: &kube::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    successors(Some(error as &dyn Error), |&error| error.source())
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc};

    use parking_lot::Mutex;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    const LIMIT: Duration = Duration::from_secs(17);

    /// Sends one request to a server that gives these refusals and then 200. Returns the final
    /// status, and the second at which each try arrived.
    async fn tries(request: &str, refusals: &[(u16, Option<u64>)]) -> (u16, Vec<u64>) {
        let (arrivals, started) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let (seen, refusals) = (arrivals.clone(), refusals.to_vec());
        let serve = move |_| {
            let mut seen = seen.lock();
            let (status, seconds) = refusals.get(seen.len()).copied().unwrap_or((200, None));
            seen.push(started.elapsed().as_secs());
            let mut response = Response::builder().status(status);
            if let Some(seconds) = seconds {
                response = response.header(RETRY_AFTER, seconds);
            }
            std::future::ready(Ok::<_, Infallible>(response.body(Body::empty()).unwrap()))
        };
        let client = retrying(Client::new(tower::service_fn(serve), "default"));
        let (method, path) = request.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(path);
        let call = client.send(request.body(Body::empty()).unwrap());
        let response = timeout_without_waits(LIMIT, call).await.unwrap().unwrap();
        (response.status().as_u16(), arrivals.lock().clone())
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_waits_as_long_as_it_is_asked_to_even_past_its_timeout() {
        let refusals = [(429, Some(1)), (503, Some(32)), (429, Some(u64::MAX))];
        for read in ["GET /api/v1/nodes", "POST /apis/a/v1/tokenreviews"] {
            assert_eq!(tries(read, &refusals).await, (200, vec![0, 1, 33, 93]));
        }
        assert_eq!(tries("GET /", &[(429, None)]).await, (200, vec![0, 0]));
        let unanswered = timeout_without_waits(LIMIT, sleep(LIMIT * 2));
        assert_eq!(unanswered.await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_ends_after_ten_retries_or_on_another_error() {
        let (status, arrivals) = tries("GET /", &[(429, Some(1)); 20]).await;
        assert_eq!((status, arrivals.len()), (429, 11));
        assert_eq!(tries("GET /", &[(500, None)]).await, (500, vec![0]));
        assert_eq!(tries("GET /", &[(403, Some(1))]).await, (403, vec![0]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_is_sent_once() {
        for write in ["PATCH /api/v1/nodes/token", "POST /api/v1/events"] {
            assert_eq!(tries(write, &[(429, Some(1))]).await, (429, vec![0]));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_takes_40_s_for_every_answer_is_read_on_the_second_try() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", server.local_addr().unwrap());
        let access = crate::api::client::ClusterAccess::anonymous(url.parse().unwrap());
        // Paused time jumps whenever all tasks wait, even for a socket. This keeps the jumps short.
        let _ticks = tokio::spawn(async {
            loop {
                sleep(Duration::from_millis(1)).await;
            }
        });
        let tries = Arc::new(Mutex::new(0));
        let accepted = tries.clone();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = server.accept().await {
                *accepted.lock() += 1;
                tokio::spawn(async move {
                    assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                    sleep(Duration::from_secs(40)).await;
                    let answer = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
                    let _ = stream.write_all(answer).await;
                });
            }
        });
        let client = retrying(access.client());
        assert_eq!(client.request_text(Request::default()).await.unwrap(), "ok");
        assert_eq!(*tries.lock(), 2);
    }

    #[tokio::test]
    async fn a_read_whose_connection_breaks_is_sent_on_another() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", server.local_addr().unwrap());
        tokio::spawn(async move {
            for answer in ["", "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"] {
                let (mut stream, _) = server.accept().await.unwrap();
                assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
                stream.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        let client = Client::try_from(kube::Config::new(url.parse().unwrap())).unwrap();
        let answer = retrying(client).request_text(Request::default()).await;
        assert_eq!(answer.unwrap(), "ok");
    }
}

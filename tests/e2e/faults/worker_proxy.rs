//! A proxy between the workers and the masters, which can leave a connection half open.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    io,
    net::{TcpListener, TcpStream},
    sync::oneshot,
    time::Instant,
};
use tokio_util::task::TaskTracker;

/// A connection that has lasted this long is taken for a stream, and not for a redirect.
const ESTABLISHED: Duration = Duration::from_secs(2);

/// The end of a connection that is not told when the other goes.
#[derive(Clone, Copy)]
pub enum Left {
    Master,
    Worker,
}

#[derive(Default)]
pub struct WorkerProxy {
    intact: Mutex<Vec<(Instant, oneshot::Sender<Left>)>>,
    /// The connections that are cut, until the remaining end closes them.
    pub half_open: TaskTracker,
}

impl WorkerProxy {
    /// Returns an address that leads to any of `masters` that is up, as a Service's does.
    pub async fn listen(self: &Arc<Self>, mut masters: Vec<String>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, proxy) = (listener.local_addr().unwrap(), self.clone());
        tokio::spawn(async move {
            while let Ok((worker, _)) = listener.accept().await {
                masters.rotate_left(1);
                tokio::spawn(proxy.clone().forward(worker, masters.clone()));
            }
        });
        address.to_string()
    }

    /// Returns false if no stream is open.
    pub fn cut(&self, left: Left, rng: &mut Rng) -> bool {
        let mut open = self.intact.lock();
        open.retain(|(_, cut)| !cut.is_closed());
        let established = open.partition_point(|(since, _)| since.elapsed() > ESTABLISHED);
        let place = rng.choice(0..established);
        place.is_some_and(|place| open.remove(place).1.send(left).is_ok())
    }

    async fn forward(
        self: Arc<Self>,
        mut worker: TcpStream,
        masters: Vec<String>,
    ) -> io::Result<()> {
        let masters: Vec<SocketAddr> = masters.iter().map(|it| it.parse().unwrap()).collect();
        let mut master = TcpStream::connect(masters.as_slice()).await?;
        worker.set_nodelay(true)?;
        master.set_nodelay(true)?;
        let (cut, left) = oneshot::channel();
        self.intact.lock().push((Instant::now(), cut));
        let left = tokio::select! {
            end = io::copy_bidirectional(&mut worker, &mut master) => return end.map(drop),
            Ok(left) = left => left,
        };
        let (mut left, gone) = match left {
            Left::Master => (master, worker),
            Left::Worker => (worker, master),
        };
        let _counted = self.half_open.token();
        drop(gone);
        io::copy(&mut left, &mut io::sink()).await.map(drop)
    }
}

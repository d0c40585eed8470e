//! The helper process. Each GPU has a thread, so that one that hangs holds up no other.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Signal, getpid, kill_process};
use tokio::time::Instant;

use super::{
    Library,
    error::Result,
    events::{EventListener, SubscribedGpus},
    ffi::Nvml,
    links::{self, ProbedGpu},
    protocol::{DriverInfo, HelperMessage, MAX_GPUS, PROBE_INTERVAL, VERSION},
    read, wire,
};

const LINKS_INTERVAL: Duration = Duration::from_mins(1);
/// How long the links wait for the slowest GPU's first probe.
const LINKS_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves the socket that is standard input, and ends the process when that is closed.
pub fn serve(library: Library) -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    if socket.peer_addr().is_err() {
        return Err(io::Error::other(
            "this helper was not started by a worker; give --nvml-socket or --gpu-operator",
        ));
    }
    let shared = Arc::new(HelperState {
        socket: Mutex::new(socket.try_clone()?),
        gpus: Mutex::default(),
        changed: Condvar::new(),
        subscribed: SubscribedGpus::default(),
    });
    shared.send(&HelperMessage::Hello { version: VERSION })?;
    thread::Builder::new().spawn(move || {
        if let Err(reason) = run(&library, &shared) {
            let _ = shared.send(&HelperMessage::Failed(reason));
        }
    })?;
    let _ = io::copy(&mut socket, &mut io::sink());
    // `exit` would run the library's destructors, which can hang like any other call.
    Ok(kill_process(getpid(), Signal::KILL)?)
}

struct HelperState {
    socket: Mutex<UnixStream>,
    /// By index, each GPU that has been probed. `None` if that failed.
    gpus: Mutex<BTreeMap<u32, Option<ProbedGpu>>>,
    /// A GPU has been probed for the first time, or has begun or ceased to answer.
    changed: Condvar,
    subscribed: SubscribedGpus,
}

impl HelperState {
    fn send(&self, message: &HelperMessage) -> io::Result<()> {
        let line = wire::encode(message)?;
        self.socket.lock().write_all(&line)
    }

    fn record(&self, index: u32, known: Option<ProbedGpu>) {
        let answers = known.is_some();
        let before = self.gpus.lock().insert(index, known);
        if before.map(|known| known.is_some()) != Some(answers) {
            self.changed.notify_one();
        }
    }
}

fn run(library: &Library, shared: &Arc<HelperState>) -> std::result::Result<(), String> {
    let (file, searched) = library.find();
    let nvml = Nvml::open(&file).map_err(|error| match searched.as_slice() {
        [] => error,
        roots => format!(
            "{error}; the library is in neither the usual folders nor the ld.so.cache of {roots:?}, so set nvidiaDriverRoot if the driver is elsewhere"
        ),
    })?;
    let driver = driver(nvml).map_err(|error| error.to_string())?;
    let count = driver.gpu_count;
    if count > MAX_GPUS {
        return Err(format!(
            "it counts {count} GPUs, and the limit is {MAX_GPUS}"
        ));
    }
    let start = Instant::now();
    let serve = || {
        shared.send(&HelperMessage::Opened(driver))?;
        for index in 0..count {
            let shared = shared.clone();
            thread::Builder::new().spawn(move || follow_gpu(nvml, index, &shared, start))?;
        }
        follow_links(shared, count as usize)
    };
    serve().map_err(|error: io::Error| error.to_string())
}

fn driver(nvml: Nvml) -> Result<DriverInfo> {
    Ok(DriverInfo {
        version: nvml.driver_version()?,
        cuda_version: nvml.cuda_version().ok(),
        gpu_count: nvml.gpu_count()?,
    })
}

/// A query about two GPUs hangs if either does, so these are made apart from the probes.
fn follow_links(shared: &HelperState, count: usize) -> io::Result<()> {
    let answering = |gpus: &BTreeMap<u32, Option<ProbedGpu>>| gpus.values().flatten().count();
    let mut gpus = shared.gpus.lock();
    shared
        .changed
        .wait_while_for(&mut gpus, |gpus| gpus.len() < count, LINKS_TIMEOUT);
    loop {
        let known: Vec<_> = gpus.values().flatten().cloned().collect();
        drop(gpus);
        shared.send(&HelperMessage::Links(links::between(&known)))?;
        gpus = shared.gpus.lock();
        shared
            .changed
            .wait_while_for(&mut gpus, |it| answering(it) == known.len(), LINKS_INTERVAL);
    }
}

/// Probes one GPU. All threads keep the schedule that began at `due`, so that a change to several
/// GPUs is seen as one.
fn follow_gpu(
    nvml: Nvml,
    index: u32,
    shared: &Arc<HelperState>,
    mut due: Instant,
) -> io::Result<()> {
    let mut listener = None;
    loop {
        let mut known = None;
        let result = nvml.gpu(index).and_then(|device| {
            let mut sample = read::gpu(device, index)?;
            let (uuid, bus_id) = (sample.gpu.uuid.clone(), sample.gpu.bus_id.clone());
            if listener.is_none() {
                let sender = shared.clone();
                let send = move |event| drop(sender.send(&HelperMessage::Event(event)));
                listener = EventListener::start(device, &uuid, &shared.subscribed, send)
                    .unwrap_or_else(|error| {
                        sample.cannot_subscribe = true;
                        sample.warnings.push(error);
                        None
                    });
            }
            sample
                .warnings
                .extend(listener.as_ref().and_then(EventListener::error));
            known = Some(ProbedGpu {
                device,
                uuid,
                bus_id,
            });
            Ok(Box::new(sample))
        });
        let result = result.map_err(Into::into);
        shared.send(&HelperMessage::Probe { index, result })?;
        shared.record(index, known);
        while due <= Instant::now() {
            due += PROBE_INTERVAL;
        }
        thread::sleep(due - Instant::now());
    }
}

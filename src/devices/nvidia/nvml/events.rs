//! Listens for each GPU's events in a thread of its own, since the failure that an Xid announces
//! often hangs the probe.

use std::{sync::Arc, thread, time::Duration};

use nvml_wrapper_sys::bindings as sys;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    error::{TIMEOUT, optional},
    ffi::{EventSet, NvmlDevice},
    protocol::{GpuEvent, PROBE_INTERVAL},
};

const EVENT_TYPES: u32 = sys::nvmlEventTypeXidCriticalError | sys::nvmlEventTypeDoubleBitEccError;
const WAIT_MS: u32 = 5000;

/// The GPUs that have been subscribed to, with their UUIDs: one that is lost cannot be asked.
pub type SubscribedGpus = Arc<Mutex<Vec<(NvmlDevice, String)>>>;

pub struct EventListener {
    /// Why the last wait failed.
    error: Arc<Mutex<Option<String>>>,
}

impl EventListener {
    /// `None` if the GPU has no such events.
    pub fn start(
        gpu: NvmlDevice,
        uuid: &str,
        subscribed: &SubscribedGpus,
        send: impl Fn(GpuEvent) + Send + 'static,
    ) -> Result<Option<Self>, String> {
        let events = optional(gpu.subscribe(EVENT_TYPES.into()), &[]);
        let events = match events.map(Option::flatten) {
            Ok(Some(events)) => events,
            Ok(None) => return Ok(None),
            // This call is not about any one GPU. NVIDIA's plugin also goes on without events.
            Err(error) if error.function == "nvmlEventSetCreate" => {
                let error = Arc::new(Mutex::new(Some(format!("Xids are not seen: {error}"))));
                return Ok(Some(Self { error }));
            }
            Err(error) => return Err(error.to_string()),
        };
        subscribed.lock().push((gpu, uuid.to_owned()));
        let listener = Self {
            error: Arc::default(),
        };
        let (subscribed, error) = (subscribed.clone(), listener.error.clone());
        let thread =
            thread::Builder::new().spawn(move || listen(&events, &subscribed, &error, send));
        thread.map_err(|error| error.to_string())?;
        Ok(Some(listener))
    }

    pub fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }
}

fn listen(
    events: &EventSet,
    subscribed: &SubscribedGpus,
    last_error: &Mutex<Option<String>>,
    send: impl Fn(GpuEvent),
) {
    // A program that crashes can raise the same Xid thousands of times.
    let mut recent: Vec<(GpuEvent, Instant)> = Vec::new();
    loop {
        let result = events.wait(WAIT_MS);
        let error = result.as_ref().err().filter(|error| error.code != TIMEOUT);
        *last_error.lock() = error.map(ToString::to_string);
        // Any lost GPU can cause an error, so it is for the probe to say which. An interrupt looks
        // like a timeout. Neither must make this spin.
        let Ok((device, data)) = result else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        recent.retain(|(_, at)| at.elapsed() < PROBE_INTERVAL);
        if let Some(event) = event(device, &data, subscribed)
            && recent.iter().all(|(sent, _)| *sent != event)
        {
            send(event.clone());
            recent.push((event, Instant::now()));
        }
    }
}

fn event(
    device: NvmlDevice,
    data: &sys::nvmlEventData_t,
    subscribed: &SubscribedGpus,
) -> Option<GpuEvent> {
    let known = subscribed
        .lock()
        .iter()
        .find(|(gpu, _)| gpu.is(device))
        .cloned();
    let instance = |id| (id != u32::MAX).then_some(id);
    Some(GpuEvent {
        gpu: known.map(|(_, uuid)| uuid).or_else(|| device.uuid().ok())?,
        xid: match u32::try_from(data.eventType).ok()? {
            sys::nvmlEventTypeXidCriticalError => Some(data.eventData),
            sys::nvmlEventTypeDoubleBitEccError => None,
            _ => return None,
        },
        gpu_instance: instance(data.gpuInstanceId),
        compute_instance: instance(data.computeInstanceId),
    })
}

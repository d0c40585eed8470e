//! The kernel's hotplug events.

use std::{io, os::fd::OwnedFd, time::Duration};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netlink},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

/// A device arrives as a burst of events, and its driver adds attributes meanwhile.
const SETTLE: Duration = Duration::from_millis(200);
/// The least time between two rescans, however many events come.
const MIN_GAP: Duration = Duration::from_secs(1);
/// The most events that are read at once. With more, every source is read again.
const MAX_BATCH: usize = 4096;
/// The multicast group on which the kernel itself sends, unlike udev.
const KERNEL_GROUP: u32 = 1;

/// The sources that events concern.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AffectedSources {
    everything: bool,
    network: bool,
    storage: bool,
}

impl AffectedSources {
    const EVERYTHING: Self = Self {
        everything: true,
        network: false,
        storage: false,
    };

    pub fn includes(self, source: &str) -> bool {
        self.everything
            || (self.network && source == "network")
            || (self.storage && source == "storage")
    }

    /// Adds an event: `ACTION@PATH`, then `KEY=value` pairs, each ending in a NUL.
    fn add(&mut self, event: &[u8]) {
        let event = String::from_utf8_lossy(event);
        let field = |key| event.split('\0').find_map(|pair| pair.strip_prefix(key));
        let is_virtual = field("DEVPATH=").is_some_and(|p| p.starts_with("/devices/virtual/"));
        match field("SUBSYSTEM=").unwrap_or_default() {
            // Pods add and remove these all the time, so they cause no full scan.
            "net" if is_virtual => self.network = true,
            "block" if is_virtual => self.storage = true,
            // Real hardware shows up in several sources, and the event for its interface reaches
            // only the host's network namespace.
            "pci" | "usb" | "net" | "block" | "nd" | "cpu" | "node" | "memory" | "module"
            | "misc" => self.everything = true,
            _ => {}
        }
    }
}

pub struct Uevents {
    socket: AsyncFd<OwnedFd>,
    not_before: Instant,
}

impl Uevents {
    /// Opens the kernel's socket, which takes no privilege.
    pub fn kernel_socket() -> io::Result<OwnedFd> {
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(netlink::KOBJECT_UEVENT),
        )?;
        net::bind(&socket, &netlink::SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        // With a smaller buffer, a storm merely costs more full scans.
        let _ = net::sockopt::set_socket_recv_buffer_size(&socket, 1 << 20);
        Ok(socket)
    }

    #[expect(
        deprecated,
        reason = "its successor is unsafe, and an `OwnedFd` meets the condition"
    )]
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            socket: AsyncFd::with_interest(socket, Interest::READABLE)?,
            not_before: Instant::now(),
        })
    }

    /// Waits for events that matter. The wait runs from the first one, so a storm cannot prolong it.
    pub async fn next(&mut self) -> io::Result<AffectedSources> {
        loop {
            self.socket.readable().await?.retain_ready();
            sleep_until(self.not_before.max(Instant::now() + SETTLE)).await;
            let affected = self.drain().await?;
            if affected != AffectedSources::default() {
                self.not_before = Instant::now() + MIN_GAP;
                return Ok(affected);
            }
        }
    }

    async fn drain(&self) -> io::Result<AffectedSources> {
        let mut ready = self.socket.readable().await?;
        let mut affected = AffectedSources::default();
        let mut buffer = [0; 4096];
        for _ in 0..MAX_BATCH {
            match net::recv(&self.socket, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => affected.add(&buffer[..length]),
                Err(Errno::AGAIN) => {
                    ready.clear_ready();
                    return Ok(affected);
                }
                // The kernel has dropped events, and any of them may have mattered.
                Err(Errno::NOBUFS) => affected = AffectedSources::EVERYTHING,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(AffectedSources::EVERYTHING)
    }
}

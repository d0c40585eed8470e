//! Runs CPUID on this machine, so that the answer does not depend on which core is asked.

use std::{
    iter,
    sync::{LazyLock, mpsc},
    thread,
    time::Duration,
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Cpu;

/// How long to wait to be scheduled on one core, which a real-time task may never give up.
const CORE_DEADLINE: Duration = Duration::from_secs(2);

/// This machine's CPU. It is decoded once, so no two passes can disagree.
pub fn native() -> &'static Cpu {
    static CPU: LazyLock<Cpu> = LazyLock::new(|| {
        let here = this_core();
        if here.flags.contains("HYBRID_CPU") {
            each_core().reduce(Cpu::merge).unwrap_or(here)
        } else {
            here
        }
    });
    &CPU
}

/// Each core that this process may run on, as seen by a thread that moves from one to the next.
pub(super) fn each_core() -> impl Iterator<Item = Cpu> {
    let (sender, receiver) = mpsc::channel();
    let each = move || {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        for core in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)) {
            let mut only = CpuSet::new();
            only.set(core);
            if sched_setaffinity(None, &only).is_ok() && sender.send(this_core()).is_err() {
                break;
            }
        }
    };
    if let Err(error) = thread::Builder::new().name("cpuid".into()).spawn(each) {
        tracing::warn!(%error, "cannot start a thread, so CPU flags are those of one core");
    }
    iter::from_fn(move || receiver.recv_timeout(CORE_DEADLINE).ok())
}

#[cfg(target_arch = "x86_64")]
fn this_core() -> Cpu {
    let cpuid = |leaf, subleaf| {
        let answer = std::arch::x86_64::__cpuid_count(leaf, subleaf);
        [answer.eax, answer.ebx, answer.ecx, answer.edx]
    };
    Cpu::decode(&cpuid, xcr0())
}

/// Other architectures have no CPUID, which is to say no leaves.
#[cfg(not(target_arch = "x86_64"))]
fn this_core() -> Cpu {
    Cpu::decode(&|_, _| [0; 4], 0)
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "XGETBV has no safe wrapper")]
fn xcr0() -> u64 {
    use std::arch::x86_64::{__cpuid, _xgetbv};

    const OSXSAVE: u32 = 1 << 27;
    if __cpuid(1).ecx & OSXSAVE == 0 {
        return 0;
    }
    // SAFETY: OSXSAVE says that the CPU has XGETBV and the kernel has enabled it, and register 0
    // then always exists.
    unsafe { _xgetbv(0) }
}

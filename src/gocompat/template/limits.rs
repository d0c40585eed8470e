//! The resource limits of templates, which are written by users and run inside the master.

use std::cell::{Cell, OnceCell};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::error::StepResult;

/// The longest template, in bytes.
pub const MAX_SOURCE: usize = 65_536;
/// How many `else if` or `else with` branches may be open at once. The parser recurses on each,
/// and its own limit of 100 on blocks and parentheses does not count them.
pub const MAX_ELSE_CHAIN: usize = 500;
/// The longest output, and the longest string on the way to it, in bytes.
pub const MAX_TEXT: usize = 1 << 20;
/// The longest list that a function may make.
pub const MAX_LIST: usize = 100_000;
/// The limit on the work in one render. Each of these is one step: an action, a loop iteration, an
/// argument, an element that a function visits, and [`BYTES_PER_STEP`] of text that it reads.
pub const MAX_STEPS: usize = 5_000_000;
const BYTES_PER_STEP: usize = 16;
/// The limit on the bytes that one render allocates for values, including temporary ones.
pub const MAX_MEMORY: usize = 32 << 20;
/// A render that allocates more than this takes the [`LargeRenderLock`].
const LARGE_MEMORY: usize = 4 << 20;
/// How deep blocks and `template` calls may go while rendering.
pub const MAX_CALL_DEPTH: usize = 200;
/// How deep lists and dicts may nest when they are printed, compared, copied or merged.
pub const MAX_VALUE_DEPTH: usize = 64;

/// Lets only one thread at a time work on a render that takes much memory, so that the peak does
/// not grow with the number of threads. It is held from [`Self::acquire`] until it is dropped.
#[derive(Default)]
pub struct LargeRenderLock(OnceCell<ReentrantMutexGuard<'static, ()>>);

impl LargeRenderLock {
    pub fn acquire(&self) {
        static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
        self.0.get_or_init(|| LOCK.lock());
    }
}

/// The steps and memory that one render has used. Its methods fail once a limit is exceeded.
#[derive(Default)]
pub struct Budget {
    steps: Cell<usize>,
    memory: Cell<usize>,
    large: LargeRenderLock,
}

impl Budget {
    /// The steps taken so far. Work that was refused for passing the limit is not counted.
    pub fn steps(&self) -> usize {
        self.steps.get().min(MAX_STEPS)
    }

    pub fn work(&self, steps: usize) -> StepResult<()> {
        self.steps.set(self.steps.get().saturating_add(steps));
        if self.steps.get() > MAX_STEPS {
            return Err(format!("the template takes more than {MAX_STEPS} steps"));
        }
        Ok(())
    }

    /// Charges one step, plus the cost of reading `bytes` of text.
    pub fn read(&self, bytes: usize) -> StepResult<()> {
        self.work(1 + bytes / BYTES_PER_STEP)
    }

    pub fn allocate(&self, bytes: usize) -> StepResult<()> {
        self.memory.set(self.memory.get().saturating_add(bytes));
        if self.memory.get() > MAX_MEMORY {
            return Err(format!(
                "the template makes more than {MAX_MEMORY} bytes of values"
            ));
        }
        if self.memory.get() > LARGE_MEMORY {
            self.large.acquire();
        }
        Ok(())
    }
}

/// Returns `depth + 1`, or an error if a value nests too deeply.
pub fn deeper(depth: usize) -> StepResult<usize> {
    if depth >= MAX_VALUE_DEPTH {
        return Err(format!(
            "a value holds itself, or nests more than {MAX_VALUE_DEPTH} deep"
        ));
    }
    Ok(depth + 1)
}

pub fn check_text(length: usize) -> StepResult<()> {
    if length > MAX_TEXT {
        return Err(format!("the text would be longer than {MAX_TEXT} bytes"));
    }
    Ok(())
}

/// A string that refuses to grow past [`MAX_TEXT`].
#[derive(Default)]
pub struct BoundedString(String);

impl BoundedString {
    pub fn push(&mut self, text: &str) -> StepResult<()> {
        check_text(self.0.len() + text.len())?;
        self.0.push_str(text);
        Ok(())
    }

    pub fn repeat(&mut self, text: &str, count: usize) -> StepResult<()> {
        check_text(text.len().saturating_mul(count))?;
        self.push(&text.repeat(count))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn into_string(self) -> String {
        self.0
    }
}

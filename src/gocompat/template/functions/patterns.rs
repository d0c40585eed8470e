//! Compiles and caches the regular expressions that templates use, and charges their cost to the
//! budget.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use regex::Regex;
use regex_automata::nfa::thompson::NFA;

use crate::gocompat::{
    pattern,
    template::{error::StepResult, limits::Budget},
};

/// How many patterns are cached across renders, and within one render.
const MAX_SHARED: usize = 64;
const MAX_PER_RENDER: usize = 32;
/// The most memory that the patterns in one such cache may take together.
const MAX_SHARED_BYTES: usize = 1 << 20;
const MAX_PER_RENDER_BYTES: usize = 8 << 20;
/// A search keeps two offsets for each group and each NFA state, in each of two tables.
const SEARCH_BYTES_PER_GROUP_AND_STATE: usize = 32;
/// The cost of compiling, in steps: a fixed part, a part for each byte, and a part for each NFA
/// state.
const COMPILE_STEPS: usize = 500;
const COMPILE_STEPS_PER_BYTE: usize = 16;
const COMPILE_STEPS_PER_STATE: usize = 8;
/// How many case-folded code points count as one step.
const FOLDED_PER_STEP: usize = 8;

type RegexCache = BTreeMap<String, Arc<CompiledRegex>>;

static SHARED: Mutex<RegexCache> = Mutex::new(RegexCache::new());

/// A compiled pattern, with what is needed to estimate the cost of a search.
pub struct CompiledRegex {
    pub regex: Regex,
    /// The size of its automaton. At worst a search visits each state for each byte.
    states: usize,
    /// Roughly its memory, with that of one search.
    bytes: usize,
}

impl CompiledRegex {
    /// Charges `budget` for a search through `bytes` of text.
    pub fn charge(&self, budget: &Budget, bytes: usize) -> StepResult<()> {
        budget.read(self.states.saturating_mul(bytes) / 4)
    }
}

/// The patterns that one render has been charged for. A render is charged even for a pattern that
/// it finds in the shared cache, so that its result never depends on other renders.
#[derive(Default)]
pub struct RenderRegexes(RefCell<RegexCache>);

impl RenderRegexes {
    /// Returns the compiled pattern. The outer error means that a limit was exceeded. The inner one
    /// means that the pattern is invalid, and would be in Go too.
    pub fn get(&self, source: &str, budget: &Budget) -> StepResult<StepResult<Arc<CompiledRegex>>> {
        if let Some(compiled) = self.0.borrow().get(source) {
            return Ok(Ok(Arc::clone(compiled)));
        }
        budget.work(COMPILE_STEPS + source.len() * COMPILE_STEPS_PER_BYTE)?;
        budget.work(pattern::folded_code_points(source) / FOLDED_PER_STEP)?;
        let shared = SHARED.lock().get(source).cloned();
        let compiled = match shared.map_or_else(|| compile(source), Ok) {
            Ok(compiled) => compiled,
            // All of the limits on a pattern are in bytes.
            Err(cause) if cause.ends_with(" bytes") => return Err(cause),
            Err(cause) => return Ok(Err(cause)),
        };
        budget.work(compiled.states * COMPILE_STEPS_PER_STATE)?;
        let limits = (MAX_PER_RENDER, MAX_PER_RENDER_BYTES);
        insert_bounded(&mut self.0.borrow_mut(), limits, source, &compiled);
        Ok(Ok(compiled))
    }
}

fn compile(source: &str) -> StepResult<Arc<CompiledRegex>> {
    let regex = pattern::compile(source).map_err(|error| error.to_string())?;
    let automaton = NFA::new(regex.as_str()).map_err(|error| error.to_string())?;
    let states = automaton.states().len();
    let search_bytes = SEARCH_BYTES_PER_GROUP_AND_STATE * regex.captures_len() * states;
    if search_bytes > MAX_PER_RENDER_BYTES {
        return Err(format!(
            "a search with so many groups would take more than {MAX_PER_RENDER_BYTES} bytes"
        ));
    }
    // It is compiled once for each direction.
    let bytes = 2 * automaton.memory_usage() + search_bytes;
    let compiled = Arc::new(CompiledRegex {
        regex,
        states,
        bytes,
    });
    if bytes <= MAX_SHARED_BYTES {
        let limits = (MAX_SHARED, MAX_SHARED_BYTES);
        insert_bounded(&mut SHARED.lock(), limits, source, &compiled);
    }
    Ok(compiled)
}

/// Adds a pattern to `cache`, clearing it first if it is full. That costs one more compile for each
/// pattern in regular use.
fn insert_bounded(
    cache: &mut RegexCache,
    (max_count, max_bytes): (usize, usize),
    source: &str,
    compiled: &Arc<CompiledRegex>,
) {
    let bytes: usize = cache.values().map(|it| it.bytes).sum();
    if cache.len() >= max_count || bytes + compiled.bytes > max_bytes {
        cache.clear();
    }
    cache.insert(source.to_owned(), Arc::clone(compiled));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_in_a_loop_is_compiled_once_and_caches_stay_bounded() {
        let (patterns, budget) = (RenderRegexes::default(), Budget::default());
        let get = |source: &str| patterns.get(source, &budget).unwrap().unwrap();
        assert!(Arc::ptr_eq(&get("^once$"), &get("^once$")));
        for number in 0..2 * MAX_SHARED {
            get(&number.to_string());
            assert!(patterns.0.borrow().len() <= MAX_PER_RENDER);
            assert!(SHARED.lock().len() <= MAX_SHARED);
        }
        let bytes = |cache: &RegexCache| cache.values().map(|it| it.bytes).sum::<usize>();
        let large = (0..6).map(|number| get(&format!(r"\pL{{40}}{number}")).bytes);
        assert!(large.sum::<usize>() > MAX_PER_RENDER_BYTES);
        assert!(bytes(&patterns.0.borrow()) <= MAX_PER_RENDER_BYTES);
        assert!(bytes(&SHARED.lock()) <= MAX_SHARED_BYTES);
    }
}

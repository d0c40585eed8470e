//! A pattern whose memory and search time are known in advance, for rules that are kept compiled.

use parking_lot::Mutex;
use regex_automata::{
    meta::{Cache, Regex},
    nfa::thompson::WhichCaptures,
};
use regex_syntax::hir::{Hir, HirKind, Look};

use super::{MAX_COMPILED_BYTES, PatternError, syntax_cause, too_large, translate_bounded};

/// Roughly the memory of the smallest pattern.
const BASE_BYTES: usize = 4 << 10;
/// How many pairs of a position in the pattern and a byte of the text count as one step.
const VISITS_PER_STEP: usize = 64;

/// Tells whether a pattern matches, but not where.
///
/// Like Go's engine, it builds no DFA, since the memory of that depends on the texts searched.
#[derive(Debug)]
pub struct Matcher {
    regex: Regex,
    /// One cache for all threads. The regex's own pool would keep a copy for each.
    cache: Mutex<Cache>,
    /// How many characters and classes the pattern has, with its repetitions written out.
    positions: usize,
    /// The most visits of positions that a search makes, however long the text is.
    max_visits: usize,
}

impl Matcher {
    /// Accepts the same patterns as [`super::compile`].
    pub fn compile(pattern: &str) -> Result<Self, PatternError> {
        Self::build(pattern).map_err(|cause| PatternError::new(pattern, &cause))
    }

    fn build(pattern: &str) -> Result<Self, String> {
        let parsed = regex_syntax::parse(&translate_bounded(pattern)?);
        let parsed = parsed.map_err(|error| syntax_cause(&error.to_string()))?;
        let config = Regex::config()
            .nfa_size_limit(Some(MAX_COMPILED_BYTES))
            .which_captures(WhichCaptures::Implicit)
            .hybrid(false)
            .dfa(false)
            .onepass(false);
        let regex = Regex::builder().configure(config).build_from_hir(&parsed);
        let regex = regex.map_err(|_| too_large())?;
        Ok(Self {
            cache: Mutex::new(regex.create_cache()),
            positions: positions(&parsed),
            max_visits: if parsed.properties().look_set_prefix().contains(Look::Start) {
                visits(&parsed, 1)
            } else {
                usize::MAX
            },
            regex,
        })
    }

    /// Whether the pattern matches anywhere in `text`.
    pub fn is_match(&self, text: &str) -> bool {
        let input = regex_automata::Input::new(text).earliest(true);
        let found = self.regex.search_half_with(&mut self.cache.lock(), &input);
        found.is_some()
    }

    /// The most memory that it takes. Its search cache can grow to twice the automaton's size.
    pub fn bytes(&self) -> usize {
        BASE_BYTES + 3 * self.regex.memory_usage()
    }

    /// The cost of searching `text`. At worst a search visits each position for each byte.
    pub fn steps(&self, text: &str) -> usize {
        let visits = self.positions.saturating_mul(text.len());
        1 + visits.min(self.max_visits) / VISITS_PER_STEP
    }
}

/// The parser limits nesting, and so the depth of this recursion.
fn positions(pattern: &Hir) -> usize {
    match pattern.kind() {
        HirKind::Empty | HirKind::Class(_) | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Capture(group) => positions(&group.sub),
        HirKind::Repetition(it) => {
            let copies = it.max.unwrap_or(it.min).max(1) as usize;
            copies.saturating_mul(positions(&it.sub))
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(positions).fold(0, usize::saturating_add)
        }
    }
}

/// The most visits of positions in `pattern`, if a search reaches it at so many `offsets` of the text.
fn visits(pattern: &Hir, mut offsets: usize) -> usize {
    match pattern.kind() {
        HirKind::Capture(group) => visits(&group.sub, offsets),
        HirKind::Alternation(parts) => {
            (parts.iter().map(|part| visits(part, offsets))).fold(0, usize::saturating_add)
        }
        HirKind::Concat(parts) => parts.iter().fold(0, |sum, part| {
            let sum = sum.saturating_add(visits(part, offsets));
            offsets = offsets.saturating_add(length_spread(part));
            sum
        }),
        _ => positions(pattern).saturating_mul(offsets.saturating_add(length_spread(pattern))),
    }
}

/// By how many bytes the longest match of `pattern` can exceed the shortest.
fn length_spread(pattern: &Hir) -> usize {
    let properties = pattern.properties();
    let longest = properties.maximum_len().unwrap_or(usize::MAX);
    longest.saturating_sub(properties.minimum_len().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_anchored_list_of_names_is_cheap_and_a_pattern_that_can_scan_the_text_is_not() {
        let names = "(MLX5_(CORE|EN|INFINIBAND|ESWITCH)|INFINIBAND_(USER_ACCESS|USER_MAD|IPOIB)|VFIO_(PCI|IOMMU_TYPE1))";
        let text = "X".repeat(6400);
        let steps = |pattern: String| Matcher::compile(&pattern).unwrap().steps(&text);
        assert!(steps(format!("^{names}$")) <= 3);
        for scanning in ["", "^.*", "(?m)^", "^a|"] {
            assert!(steps(format!("{scanning}{names}$")) > 6400, "{scanning}");
        }
    }
}

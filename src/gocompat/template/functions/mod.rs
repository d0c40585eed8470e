//! The functions that a template may call: Go's own, and those of Sprig 3.3.0 that are pure.

mod builtin;
mod call;
mod constraint;
mod decimal;
mod dicts;
mod encoding;
mod flow;
mod json;
mod lists;
mod maths;
mod paths;
mod patterns;
mod regex;
mod semver;
mod strings;
mod words;

use std::{collections::HashMap, ops::RangeInclusive, sync::LazyLock};

pub use call::Invocation;
pub use patterns::RenderRegexes;

use super::{error::StepResult, value::Value};

/// As the end of a function's argument count: any number.
const MANY: usize = usize::MAX;

/// Sprig's functions that nodemark lacks. A label must depend only on features, which rules out
/// randomness, the clock and the local time zone.
const UNSUPPORTED: &str = "\
    ago date dateInZone dateModify date_in_zone date_modify durationRound htmlDate htmlDateInZone \
    mustDateModify mustToDate must_date_modify now toDate unixEpoch \
    randAlpha randAlphaNum randAscii randBytes randInt randNumeric shuffle uuidv4 \
    bcrypt buildCustomCert decryptAES derivePassword encryptAES genCA genCAWithKey genPrivateKey \
    genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey htpasswd \
    urlJoin urlParse";

/// A template function: its names (separated by spaces), how many arguments it takes, and its body.
pub struct Function(
    &'static str,
    RangeInclusive<usize>,
    fn(&Invocation) -> StepResult<Value>,
);

static BY_NAME: LazyLock<HashMap<&str, &Function>> = LazyLock::new(|| {
    let families = [
        builtin::FUNCTIONS,
        dicts::FUNCTIONS,
        encoding::FUNCTIONS,
        flow::FUNCTIONS,
        json::FUNCTIONS,
        lists::FUNCTIONS,
        maths::FUNCTIONS,
        paths::FUNCTIONS,
        regex::FUNCTIONS,
        semver::FUNCTIONS,
        strings::FUNCTIONS,
        words::FUNCTIONS,
    ];
    families
        .into_iter()
        .flatten()
        .flat_map(|function| function.0.split(' ').map(move |name| (name, function)))
        .collect()
});

impl Function {
    pub fn call(&self, call: &Invocation) -> StepResult<Value> {
        let Self(names, arguments, body) = self;
        let result = if arguments.contains(&call.values.len()) {
            let bytes = call.values.iter().map(Value::bytes).sum();
            call.heap.budget.read(bytes).and_then(|()| body(call))
        } else {
            let wanted = match (*arguments.start(), *arguments.end()) {
                (least, MANY) => format!("at least {least}"),
                (exactly, _) => exactly.to_string(),
            };
            let got = call.values.len();
            Err(format!(
                "wrong number of arguments: want {wanted}, got {got}"
            ))
        };
        result.map_err(|cause| format!("{}: {cause}", names.replace(' ', "/")))
    }
}

pub fn find(name: &str) -> Option<&'static Function> {
    BY_NAME.get(name).copied()
}

/// Finds the method `name` of `receiver`. A method takes its receiver as the first argument.
pub fn method(receiver: &Value, name: &str) -> Option<&'static Function> {
    let methods = match receiver {
        Value::Version(_) => semver::METHODS,
        _ => &[],
    };
    methods.iter().find(|method| method.0 == name)
}

pub fn is_unsupported(name: &str) -> bool {
    unsupported_names().any(|known| known == name)
}

pub fn unsupported_names() -> impl Iterator<Item = &'static str> {
    UNSUPPORTED.split(' ')
}

pub fn names() -> impl Iterator<Item = &'static str> {
    BY_NAME.keys().copied()
}

/// The real function that `name` is most likely a misspelling of.
pub fn nearest(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase();
    names()
        .chain(unsupported_names())
        .filter(|known| known.len().abs_diff(name.len()) <= 2)
        .map(|known| (strsim::osa_distance(&name, &known.to_lowercase()), known))
        .filter(|(distance, _)| *distance <= (name.len() / 3).clamp(1, 2))
        .min()
        .map(|(_, known)| known)
}

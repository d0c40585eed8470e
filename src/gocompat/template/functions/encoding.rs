//! Base 64, base 32 and checksums.

use std::sync::LazyLock;

use data_encoding::{BASE32, BASE64, Encoding, HEXLOWER};
use ring::digest;

use super::{Function, Invocation};
use crate::gocompat::template::{error::StepResult, value::Value};

pub const FUNCTIONS: &[Function] = &[
    Function("b64enc", 1..=1, |call| encode(call, &BASE64)),
    Function("b32enc", 1..=1, |call| encode(call, &BASE32)),
    Function("b64dec", 1..=1, |call| decode(call, &LENIENT_BASE64)),
    Function("b32dec", 1..=1, |call| decode(call, &LENIENT_BASE32)),
    Function("sha1sum", 1..=1, |call| {
        sum(call, &digest::SHA1_FOR_LEGACY_USE_ONLY)
    }),
    Function("sha256sum", 1..=1, |call| sum(call, &digest::SHA256)),
    Function("sha512sum", 1..=1, |call| sum(call, &digest::SHA512)),
    Function("adler32sum", 1..=1, |call| {
        call.string(adler2::adler32_slice(call.str(0)?.as_bytes()).to_string())
    }),
];

static LENIENT_BASE64: LazyLock<Encoding> = LazyLock::new(|| lenient(BASE64));
static LENIENT_BASE32: LazyLock<Encoding> = LazyLock::new(|| lenient(BASE32));

/// Go ignores the unused bits in the last character, where `data_encoding` requires zeros.
fn lenient(strict: Encoding) -> Encoding {
    let mut specification = strict.specification();
    specification.check_trailing_bits = false;
    specification.encoding().unwrap_or(strict)
}

fn encode(call: &Invocation, encoding: &Encoding) -> StepResult<Value> {
    call.string(encoding.encode(call.str(0)?.as_bytes()))
}

fn decode(call: &Invocation, encoding: &Encoding) -> StepResult<Value> {
    let text = call.str(0)?.replace(['\r', '\n'], "");
    if text.trim_end_matches('=').contains('=') {
        return Err("data follows the padding".into());
    }
    let bytes = encoding.decode(text.as_bytes());
    let bytes = bytes.map_err(|error| error.to_string())?;
    call.string(String::from_utf8(bytes).map_err(|_| "the result is not UTF-8")?)
}

fn sum(call: &Invocation, algorithm: &'static digest::Algorithm) -> StepResult<Value> {
    let digest = digest::digest(algorithm, call.str(0)?.as_bytes());
    call.string(HEXLOWER.encode(digest.as_ref()))
}

//! Kubernetes' resource quantities, such as `4`, `1.5Gi` or `2e3`.

use std::{fmt, str::FromStr};

/// A quantity's text and its amount. The API server rewrites `1024Mi` as `1Gi`, so two quantities
/// are equal if their amounts are.
#[derive(Clone, Debug)]
pub struct Quantity {
    text: String,
    /// Rounded up, as the API server does with a Node's resources.
    thousandths: u128,
}

/// Why a value cannot be the amount of an extended resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("the value is not a quantity such as 4, 500m or 16Gi")]
    Syntax,
    #[error("the value is negative")]
    Negative,
    #[error("the value is above 2^63 - 1, or has too many digits")]
    TooLarge,
}

impl Quantity {
    pub fn is_whole(&self) -> bool {
        self.thousandths.is_multiple_of(1000)
    }

    /// The amount, unless it is a fraction.
    pub fn whole(&self) -> Option<u128> {
        self.is_whole().then_some(self.thousandths / 1000)
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.thousandths == other.thousandths
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        if whole.is_empty() && fraction.is_empty() {
            return Err(QuantityError::Syntax);
        }
        let (twos, tens) = scale(suffix).ok_or(QuantityError::Syntax)?;
        let thousandths = thousandths(whole, fraction.trim_end_matches('0'), twos, tens)
            .filter(|&amount| amount <= u128::from(i64::MAX.unsigned_abs()) * 1000)
            .ok_or(QuantityError::TooLarge)?;
        if text.starts_with('-') && thousandths > 0 {
            return Err(QuantityError::Negative);
        }
        Ok(Self {
            text: text.into(),
            thousandths,
        })
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    )
}

/// The powers of two and of ten that a suffix stands for.
fn scale(suffix: &str) -> Option<(u32, i32)> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .into_iter()
        .zip((10..).step_by(10));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip((-9..).step_by(3));
    let named = binary
        .map(|(name, twos)| (name, twos, 0))
        .chain(decimal.map(|(name, tens)| (name, 0, tens)));
    match named.into_iter().find(|&(name, ..)| name == suffix) {
        Some((_, twos, tens)) => Some((twos, tens)),
        // The exponent is limited to an `i8`, because the API server would compute with that many
        // digits.
        None => Some((
            0,
            suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into(),
        )),
    }
}

fn thousandths(whole: &str, fraction: &str, twos: u32, tens: i32) -> Option<u128> {
    let digits = format!("0{whole}{fraction}")
        .parse::<u128>()
        .ok()?
        .checked_mul(1 << twos)?;
    let tens = tens + 3 - i32::try_from(fraction.len()).ok()?;
    match 10_u128.checked_pow(tens.unsigned_abs()) {
        Some(power) if tens < 0 => Some(digits.div_ceil(power)),
        Some(power) => digits.checked_mul(power),
        None if tens < 0 || digits == 0 => Some(digits.min(1)),
        None => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn amount(text: &str) -> Result<u128, QuantityError> {
        text.parse().map(|quantity: Quantity| quantity.thousandths)
    }

    #[test]
    fn every_notation_gives_its_amount() {
        let cases = [
            ("0", 0),
            ("-0", 0),
            ("+7", 7000),
            ("007", 7000),
            ("1.", 1000),
            (".5", 500),
            ("500m", 500),
            ("1n", 1),
            ("1e-100", 1),
            ("1.5Ki", 1_536_000),
            ("2k", 2_000_000),
            ("2E3", 2_000_000),
            ("2e+3", 2_000_000),
            ("1E", 10_u128.pow(21)),
        ];
        for (text, expected) in cases {
            assert_eq!(amount(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_a_node_cannot_have_is_refused() {
        for text in [
            "",
            "k",
            "1K",
            "1 ",
            " 1",
            "1,5",
            "1e",
            "1e1.5",
            "1e999999999",
            "--1",
            "true",
        ] {
            assert_eq!(amount(text), Err(QuantityError::Syntax), "{text}");
        }
        assert_eq!(amount("-1"), Err(QuantityError::Negative));
        for text in ["8Ei", "1e100", &"9".repeat(60)] {
            assert_eq!(amount(text), Err(QuantityError::TooLarge), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn spellings_of_one_amount_are_equal(number in 0..1_u64 << 32, thousandths in 0..1000_u64) {
            let exact = Ok(u128::from(number * 1000 + thousandths));
            prop_assert_eq!(amount(&format!("{number}.{thousandths:03}")), exact);
            prop_assert_eq!(amount(&format!("{number}{thousandths:03}m")), exact);
            prop_assert_eq!(amount(&format!("{number}{thousandths:03}e-3")), exact);
            prop_assert_eq!(amount(&format!("{number}Mi")), amount(&format!("{}Ki", number * 1024)));
            prop_assert_eq!(amount(&format!("{number}Ki")), amount(&(number * 1024).to_string()));
        }

        #[test]
        fn what_is_accepted_is_kept_as_written(text in "[-+]?[0-9]{0,45}[.]?[0-9]{0,45}[eEKMimné]{0,2}-?[0-9]{0,3}") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert_eq!(quantity.to_string(), text);
            }
        }
    }
}

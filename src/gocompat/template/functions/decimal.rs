//! The decimal arithmetic behind Sprig's float functions, by which 0.1 and 0.2 make 0.3.

use num_bigint::{BigInt, Sign};

use crate::gocompat::template::{error::StepResult, number};

/// The places to which a quotient is rounded.
const QUOTIENT_PLACES: i32 = 16;
/// The most digits of a result, zeros on either side included. A float needs under 400.
const MAX_DIGITS: usize = 4_096;

/// `digits` times ten to the `exponent`.
pub struct Decimal {
    digits: BigInt,
    exponent: i32,
}

impl Decimal {
    /// The shortest decimal that reads back as `float`.
    pub fn new(float: f64) -> StepResult<Self> {
        if !float.is_finite() {
            return Err("a number is not finite".into());
        }
        let (text, first) = number::digits(float, None);
        let digits: BigInt = text.parse().unwrap_or_default();
        Ok(Self {
            digits: if float < 0.0 { -digits } else { digits },
            exponent: first + 1 - i32::try_from(text.len()).unwrap_or(0),
        })
    }

    fn checked(digits: BigInt, exponent: i32) -> StepResult<Self> {
        let decimal = Self { digits, exponent };
        if decimal.size() > MAX_DIGITS {
            return Err(format!("a result has more than {MAX_DIGITS} digits"));
        }
        Ok(decimal)
    }

    /// About how many digits it takes to write out.
    pub fn size(&self) -> usize {
        let size = self.digits.bits() * 3 / 10 + u64::from(self.exponent.unsigned_abs());
        usize::try_from(size).unwrap_or(usize::MAX)
    }

    /// The digits for an `exponent` that is no greater than its own.
    fn digits_at(self, exponent: i32) -> BigInt {
        self.digits * BigInt::from(10).pow(self.exponent.abs_diff(exponent))
    }

    pub fn add(self, other: Self) -> StepResult<Self> {
        let exponent = self.exponent.min(other.exponent);
        Self::checked(
            self.digits_at(exponent) + other.digits_at(exponent),
            exponent,
        )
    }

    pub fn subtract(self, mut other: Self) -> StepResult<Self> {
        other.digits = -other.digits;
        self.add(other)
    }

    pub fn multiply(self, other: Self) -> StepResult<Self> {
        Self::checked(self.digits * other.digits, self.exponent + other.exponent)
    }

    /// Rounds halves away from zero.
    pub fn divide(mut self, other: Self) -> StepResult<Self> {
        if other.digits.sign() == Sign::NoSign {
            return Err("division by zero".into());
        }
        self.exponent += QUOTIENT_PLACES;
        let exponent = self.exponent.min(other.exponent);
        let (top_sign, top) = self.digits_at(exponent).into_parts();
        let (bottom_sign, bottom) = other.digits_at(exponent).into_parts();
        let quotient = (top * 2_u8 + &bottom) / (bottom * 2_u8);
        let quotient = BigInt::from_biguint(top_sign * bottom_sign, quotient);
        Self::checked(quotient, -QUOTIENT_PLACES)
    }

    pub fn to_float(&self) -> f64 {
        let text = format!("{}e{}", self.digits, self.exponent);
        text.parse().unwrap_or(f64::NAN)
    }
}

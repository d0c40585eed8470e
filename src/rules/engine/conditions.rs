//! Conditions as they are typed on a command line, tested by the rules' own operators.

use super::{
    expression::{CompiledExpression, Element},
    meter::Meter,
};
use crate::{
    api::nfd,
    features::{FeatureSet, Packed},
    text::showable,
};

/// Each symbol with its operator. One that begins with another comes first.
const OPERATORS: [(&str, &str); 8] = [
    ("!=", "NotIn"),
    (">=", "Ge"),
    ("<=", "Le"),
    ("==", "In"),
    ("=", "In"),
    ("~", "InRegexp"),
    (">", "Gt"),
    ("<", "Lt"),
];

/// All of them must hold.
pub struct Conditions(Vec<(String, CompiledExpression)>);

impl Conditions {
    pub fn parse(written: &[String]) -> Result<Self, String> {
        let meter = Meter::for_rule();
        let compile = |text: &String| {
            let fail = |cause: &dyn ToString| {
                format!(
                    "cannot use the condition \"{}\": {}",
                    showable(text, 320),
                    showable(&cause.to_string(), 320)
                )
            };
            let advice = "write NAME, !NAME, NAME=A,B, NAME!=A,B, NAME~REGEX, or NAME with <, <=, > or >= and a number or version";
            let (name, expression) = split(text.trim())
                .filter(|(name, _)| !name.is_empty())
                .ok_or_else(|| fail(&advice))?;
            let compiled = CompiledExpression::compile(&expression, &meter);
            match compiled.problem() {
                Some(problem) => Err(fail(problem)),
                None => Ok((name.to_owned(), compiled)),
            }
        };
        written
            .iter()
            .map(compile)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// The elements that are tested.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// `None` if a value cannot be compared, as when it is no number.
    pub fn accept_device(&self, device: &Packed) -> Option<bool> {
        self.accept(|name| device.get(name).into())
    }

    /// As [`Self::accept_device`], for the flags and attributes of `set`.
    pub fn accept_elements(&self, set: &FeatureSet) -> Option<bool> {
        self.accept(|name| match set.attribute(name) {
            None if set.flags.as_ref().is_some_and(|it| it.contains(name)) => Element::Flag,
            value => value.into(),
        })
    }

    /// As in a rule, a condition that is false outweighs an error in another.
    fn accept<'a>(&self, element: impl Fn(&str) -> Element<'a>) -> Option<bool> {
        let (meter, mut result) = (Meter::for_rule(), Some(true));
        for (name, expression) in &self.0 {
            match expression.matches(element(name), &meter) {
                Ok(true) => {}
                Ok(false) => return Some(false),
                Err(_) => result = None,
            }
        }
        result
    }
}

fn split(text: &str) -> Option<(&str, nfd::Expression)> {
    let expression = |op: &str, value| nfd::Expression {
        op: op.into(),
        value,
        r#type: String::new(),
    };
    let is_symbol = |c| "!=<>~".contains(c);
    let Some(at) = text.find(is_symbol) else {
        return Some((text, expression("Exists", Vec::new())));
    };
    if let Some(name) = text.strip_prefix('!').filter(|it| !it.contains(is_symbol)) {
        return Some((name.trim(), expression("DoesNotExist", Vec::new())));
    }
    let (name, rest) = text.split_at(at);
    let (op, operand) = OPERATORS
        .into_iter()
        .find_map(|(symbol, op)| Some((op, rest.strip_prefix(symbol)?.trim())))?;
    let expression = match op {
        "In" | "NotIn" => expression(op, operand.split(',').map(|it| it.trim().into()).collect()),
        _ if op == "InRegexp" || !operand.contains('.') => expression(op, vec![operand.into()]),
        _ => nfd::Expression {
            r#type: "version".into(),
            ..expression(op, vec![operand.into()])
        },
    };
    Some((name.trim(), expression))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::Attributes;

    #[test]
    fn each_form_means_what_its_operator_does_in_a_rule() {
        let device = Attributes::from([
            ("a".into(), "10".into()),
            ("v".into(), "5.15".into()),
            ("t".into(), "x".into()),
        ])
        .into();
        let test =
            |text: &str| Conditions::parse(&[text.into()]).map(|it| it.accept_device(&device));
        for (texts, expected) in [
            (
                "a|!b|a=9, 10|a == 10|a!=9|a>9|a<=10|v>=5.4|t~^[x,y]$",
                Some(true),
            ),
            ("b|!a|a=1|b!=1|a<10|v<5.4", Some(false)),
            ("t>1", None),
        ] {
            for text in texts.split('|') {
                assert_eq!(test(text), Ok(expected), "{text}");
            }
        }
        for text in ["", "=1", "!a=1", "a!", "a>x", "a~("] {
            assert!(test(text).is_err(), "{text}");
        }
    }
}

//! A rule's labels, or its vars: a static map, and a template that prints more entries.

use std::collections::BTreeSet;

use super::{error::EvalError, meter::Meter};
use crate::{
    features::{Attributes, key_pattern::KeyPattern},
    gocompat::template::{Data, Template, TemplateError},
    text,
};

/// How much of a template's output is read in one step.
const BYTES_PER_STEP: usize = 16;

/// A rule's `labels` with its `labelsTemplate`, or its `vars` with its `varsTemplate`.
#[derive(Debug)]
pub struct TemplatedMap {
    pub fixed: Attributes,
    /// The name of the template's field in the rule, for error messages.
    field: &'static str,
    /// The keys that the template can print.
    printable: BTreeSet<KeyPattern>,
    /// `None` if the rule has no such template.
    template: Option<Result<Template, TemplateError>>,
}

impl TemplatedMap {
    pub fn compile(field: &'static str, source: &str, fixed: &Attributes) -> Self {
        let template = (!source.is_empty()).then(|| Template::compile(source));
        Self {
            fixed: fixed.clone(),
            field,
            printable: match &template {
                None => BTreeSet::new(),
                Some(Ok(template)) => template.keys(),
                Some(Err(_)) => [KeyPattern::any()].into(),
            },
            template,
        }
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether `key` matches the pattern of a key that the template can print.
    pub fn might_print(&self, key: &str) -> bool {
        self.printable.iter().any(|pattern| pattern.matches(key))
    }

    /// Every key that it can produce, static or printed.
    pub fn keys(&self) -> BTreeSet<KeyPattern> {
        let fixed = self.fixed.keys().map(KeyPattern::new);
        fixed.chain(self.printable.iter().cloned()).collect()
    }

    /// The template's compile error, if it has one.
    pub fn problem(&self) -> Option<String> {
        let error = self.template.as_ref()?.as_ref().err()?;
        Some(format!("{}: {error}", self.field))
    }

    /// Renders the template, and adds each `key=value` line of its output to `pairs`.
    pub fn render_into(
        &self,
        data: &Data,
        pairs: &mut Attributes,
        meter: &Meter,
    ) -> Result<(), EvalError> {
        let field = self.field;
        let printed = match &self.template {
            None => return Ok(()),
            Some(Ok(template)) => {
                let rendered = template.render(data);
                meter.work(rendered.steps)?;
                rendered.text
            }
            Some(Err(error)) => Err(error.clone()),
        };
        let printed = printed.map_err(|error| EvalError::Broken(format!("{field}: {error}")))?;
        meter.work(printed.len() / BYTES_PER_STEP)?;
        for line in printed
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
        {
            let (key, value) = line.split_once('=').ok_or_else(|| {
                let line = text::shorten(line, 100);
                EvalError::Broken(format!(
                    "{field}: it printed \"{line}\", which is not key=value"
                ))
            })?;
            meter.give(key, value)?;
            pairs.insert(key.into(), value.into());
        }
        Ok(())
    }
}

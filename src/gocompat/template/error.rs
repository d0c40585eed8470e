//! Why a template did not compile or render.

use crate::text;

/// Messages quote the template and its data, which can be long.
const MAX_MESSAGE: usize = 300;

/// The result of one step of parsing or rendering. The error is only a message: the caller adds the
/// line number to make a [`TemplateError`].
pub(super) type StepResult<T> = Result<T, String>;

/// One line, safe to log, that names the cause and, where known, the template's line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct TemplateError {
    line: Option<usize>,
    message: String,
}

impl TemplateError {
    pub(super) fn new(line: Option<usize>, message: &str) -> Self {
        Self {
            line,
            message: text::escape(&text::shorten(message, MAX_MESSAGE)),
        }
    }

    pub(super) fn at(line: usize, message: &str) -> Self {
        Self::new(Some(line), message)
    }

    pub(super) fn unsupported_function(line: usize, name: &str) -> Self {
        Self::at(line, &format!("Sprig's function {name:?} is not supported"))
    }
}

impl From<gotmpl::TemplateError> for TemplateError {
    fn from(error: gotmpl::TemplateError) -> Self {
        match error {
            gotmpl::TemplateError::Parse { line, message, .. }
            | gotmpl::TemplateError::Lex { line, message, .. } => {
                Self::new((line > 0).then_some(line), &message)
            }
            other => Self::new(None, &other.to_string()),
        }
    }
}

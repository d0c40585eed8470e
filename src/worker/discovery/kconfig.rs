//! `kernel.config`: the options that the running kernel was built with.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
    path::Path,
    sync::Arc,
};

use flate2::read::MultiGzDecoder;

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{ReadContext, release},
};
use crate::{
    features::{Attributes, FeatureSet, SetState},
    files::{
        dir::{MAX_FILE_BYTES, ReadError},
        read::{open_file, too_large},
    },
};

/// Where distributions keep the config, best first. `{}` is the kernel's release.
const PATHS: [&str; 11] = [
    "proc/config.gz",
    "usr/src/linux-{}/.config",
    "usr/src/linux-rt-{}/.config",
    "usr/src/linux/.config",
    "usr/lib/modules/{}/config",
    "usr/lib/ostree-boot/config-{}",
    "usr/lib/kernel/config-{}",
    "usr/src/linux-headers-{}/.config",
    "lib/modules/{}/build/.config",
    "usr/src/linux-rt-headers-{}/.config",
    "boot/config-{}",
];

pub fn read(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let release = release(context);
    let given = Some(&context.config.sources.kernel.kconfig_file).filter(|file| !file.is_empty());
    let given = given.map(|file| {
        let opened = open_file(Path::new(file)).map_err(|cause| ReadError::new(file, cause));
        (file.into(), opened)
    });
    let usual = PATHS
        .into_iter()
        .filter(|path| release.is_ok() || !path.contains("{}"))
        .map(|path| path.replace("{}", release.as_deref().unwrap_or_default()))
        .map(|path| (context.root.show(&path), context.root.open(&path)));

    let known = context.remembered.state_of(context.set);
    let mut gaps = OptionalFileErrors::default();
    for (path, file) in given.into_iter().chain(usual) {
        let zipped = path.extension().is_some_and(|extension| extension == "gz");
        let parse = |file| parse(file, zipped, known).map_err(|cause| ReadError::new(path, cause));
        match file.and_then(parse) {
            Ok(set) => return Ok(ReadResult::Found(set, gaps)),
            Err(error) if error.is_not_found() => {}
            Err(error) => gaps.add(&error),
        }
    }
    Ok(match gaps.first() {
        Some(reason) => ReadResult::Failed(reason.clone()),
        None => ReadResult::Missing {
            reason: format!("the config of kernel {} has gone", release?),
            otherwise: None,
        },
    })
}

/// Building the set takes over a megabyte, which the allocator would keep after each pass, and the
/// set rarely changes. So the file is compared with `known` line by line, and the set is rebuilt
/// only if it differs.
fn parse(mut file: File, zipped: bool, known: &SetState) -> io::Result<Arc<FeatureSet>> {
    if let SetState::Found(set) = known
        && let Some(known) = &set.attributes
    {
        let (mut count, mut same) = (0, true);
        for_each_option(&file, zipped, |name, value| {
            count += 1;
            same &= known.has(name, value);
        })?;
        if same && count == known.len() {
            return Ok(Arc::clone(set));
        }
        file.rewind()?;
    }
    let mut options = Attributes::new();
    for_each_option(&file, zipped, |name, value| {
        options.insert(name.to_owned(), value.to_owned());
    })?;
    Ok(Arc::new(FeatureSet::of_attributes(options)))
}

fn for_each_option(file: &File, zipped: bool, mut each: impl FnMut(&str, &str)) -> io::Result<()> {
    let text: Box<dyn Read> = if zipped {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let mut text = BufReader::new(text).take(MAX_FILE_BYTES as u64 + 1);
    let mut line = Vec::new();
    while text.read_until(b'\n', &mut line)? > 0 {
        if let Some(option) = String::from_utf8_lossy(&line).strip_prefix("CONFIG_")
            && let Some((name, value)) = option.split_once('=')
        {
            each(name, value.trim_end().trim_matches('"'));
        }
        line.clear();
    }
    match text.limit() {
        0 => Err(too_large(MAX_FILE_BYTES)),
        _ => Ok(()),
    }
}

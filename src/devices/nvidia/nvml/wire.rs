//! Reads and writes the [protocol](super::protocol)'s lines.

use std::io;

use serde_json::{Map, Value};
use tokio::{
    io::{
        AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
        BufReader,
    },
    sync::mpsc,
};

use super::protocol::{HelperMessage, KINDS, MAX_MESSAGE_BYTES, VERSION};

pub fn encode(message: &HelperMessage) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &HelperMessage,
) -> io::Result<()> {
    stream.write_all(&encode(message)?).await
}

/// The next message of a kind that this release knows. `None` at the stream's end.
pub async fn read(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<HelperMessage>> {
    loop {
        let mut line = Vec::new();
        let mut limited = (&mut *stream).take(MAX_MESSAGE_BYTES);
        if limited.read_until(b'\n', &mut line).await? == 0 {
            return Ok(None);
        }
        match serde_json::from_slice(&line) {
            Err(_) if is_of_a_later_kind(&line) => {}
            message => return Ok(Some(message?)),
        }
    }
}

fn is_of_a_later_kind(line: &[u8]) -> bool {
    let object = serde_json::from_slice::<Map<String, Value>>(line);
    object.is_ok_and(|it| it.len() == 1 && KINDS.iter().all(|&kind| !it.contains_key(kind)))
}

/// Passes a helper's messages on until the stream ends.
pub async fn relay(
    stream: impl AsyncRead + Unpin,
    sender: &mpsc::Sender<HelperMessage>,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    while let Some(message) = read(&mut stream).await? {
        match message {
            HelperMessage::Hello { version: VERSION } => {}
            HelperMessage::Hello { version } => {
                let error = format!("it speaks version {version}, and this worker {VERSION}");
                return Err(io::Error::other(error));
            }
            message => drop(sender.send(message).await),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the first release sends. Every later one must understand this, and send at least these
    /// fields.
    const VERSION_1: &str = r#"{"opened":{"version":"550.54.15","cudaVersion":12040,"gpuCount":2}}
{"probe":{"index":0,"result":{"Ok":{"gpu":{"index":0,"uuid":"GPU-a","minor":1,"name":"A100","busId":"0000:07:00.0","pciClass":null,"numaNode":null,"memoryBytes":8,"computeCapability":[8,0],"mig":{"enabled":[{"index":0,"uuid":"MIG-a","gpuInstance":1,"computeInstance":0,"profileConstant":7,"attributes":{"memoryMib":1,"multiprocessors":2,"gpuSlices":3,"computeSlices":4,"copyEngines":5,"decoders":6,"encoders":7,"jpegEngines":8,"ofaEngines":9}}]},"clique":"c.1","links":{}},"unread":["minor","memory","computeCapability","clique"],"recovery":"reset","deaf":true,"warnings":["w"]}}}}
{"probe":{"index":1,"result":{"Err":{"reason":"lost","certain":true}}}}
{"links":[{"from":"GPU-a","to":"GPU-b","link":{"nvlinks":12,"ancestor":"oneSwitch"}}]}
{"event":{"gpu":"GPU-a","xid":79,"gpuInstance":1,"computeInstance":null}}
{"failed":"why"}
"#;

    async fn relayed(text: &str) -> io::Result<Vec<Value>> {
        let (sender, mut messages) = mpsc::channel(16);
        relay(text.as_bytes(), &sender).await?;
        let messages = std::iter::from_fn(|| messages.try_recv().ok());
        Ok(messages.map(|it| serde_json::json!(it)).collect())
    }

    #[tokio::test]
    async fn version_1_is_unchanged_and_what_later_releases_add_is_skipped() {
        let lines = VERSION_1.lines();
        let expected: Vec<Value> = lines.map(|it| serde_json::from_str(it).unwrap()).collect();
        let later = VERSION_1.replace("\"index\":", "\"colour\":1,\"index\":");
        let later =
            format!("{{\"hello\":{{\"version\":1,\"x\":1}}}}\n{{\"power\":[300]}}\n{later}");
        assert_eq!(relayed(&later).await.unwrap(), expected);

        // A kind that is known is never skipped.
        let kinds = expected
            .iter()
            .flat_map(|it| it.as_object().unwrap().keys());
        for kind in kinds {
            assert!(relayed(&format!("{{\"{kind}\":7}}\n")).await.is_err());
        }
    }

    #[tokio::test]
    async fn a_helper_of_another_version_or_without_end_is_refused() {
        let (sender, mut messages) = mpsc::channel(1);
        let newer = "{\"hello\":{\"version\":2}}\n{\"failed\":\"\"}\n";
        let error = relay(newer.as_bytes(), &sender).await.unwrap_err();
        assert_eq!(error.to_string(), "it speaks version 2, and this worker 1");
        assert!(relay(tokio::io::repeat(b' '), &sender).await.is_err());
        assert!(messages.try_recv().is_err());
    }
}

//! What a real kubelet cannot be made to do or to ask. The rest is in `tests/kubelet`.

use std::{fs, sync::Barrier, time::Duration};

use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use prometheus_client::registry::Registry;
use prost::Message;
use tempfile::TempDir;
use tokio::{
    net::UnixListener,
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Request, Response, Status, Streaming, transport::Channel};

use super::{
    wire::{
        AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest, Empty,
        ListAndWatchResponse, PreferredAllocationRequest, RegisterRequest,
        device_plugin_client::DevicePluginClient,
        registration_server::{Registration, RegistrationServer},
    },
    *,
};
use crate::devices::resource::{Device, Grant};

const NAME: &str = "example.com/thing";

type PluginClient = DevicePluginClient<Channel>;
type RegisterCall = (RegisterRequest, oneshot::Sender<Result<(), Status>>);

/// Devices whose IDs start with `bad` are unhealthy. Both calls run `first`.
struct FakeResource {
    devices: Vec<Device>,
    first: Box<dyn Fn() + Send + Sync>,
}

fn resource_that(ids: &[&str], first: impl Fn() + Send + Sync + 'static) -> Arc<dyn Resource> {
    let device = |id: &&str| Device {
        id: (*id).into(),
        healthy: !id.starts_with("bad"),
        numa_node: Some(1),
    };
    Arc::new(FakeResource {
        devices: ids.iter().map(device).collect(),
        first: Box::new(first),
    })
}

fn fake_resource(ids: &[&str]) -> Arc<dyn Resource> {
    resource_that(ids, || ())
}

impl Resource for FakeResource {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn allocate(&self, ids: &[String]) -> Result<Grant, String> {
        (self.first)();
        Ok(Grant {
            cdi_devices: ids.to_vec(),
            ..Grant::default()
        })
    }

    fn prefer(&self, available: &[String], _: &[String], size: usize) -> Vec<String> {
        (self.first)();
        available[available.len() - size..].to_vec()
    }
}

/// Leaves each answer to the test.
struct FakeKubelet(mpsc::UnboundedSender<RegisterCall>);

#[tonic::async_trait]
impl Registration for FakeKubelet {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let (sender, answer) = oneshot::channel();
        self.0.send((request.into_inner(), sender)).unwrap();
        let answer = answer.await.map_err(|_| Status::aborted(""))?;
        answer.map(|()| Response::new(Empty {}))
    }
}

struct ServerFixture {
    offer: watch::Sender<Resources>,
    folder: SocketDir,
    calls: mpsc::UnboundedReceiver<RegisterCall>,
    kubelet: JoinSet<()>,
    _host: AbortOnDropHandle<()>,
    root: TempDir,
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(20), future).await.unwrap()
}

impl ServerFixture {
    /// With no folder of plugins yet, at a path that is too long for a socket.
    fn new(resource: Arc<dyn Resource>) -> Self {
        let root = TempDir::new().unwrap();
        let socket_dir = root.path().join("k".repeat(120)).join("device-plugins");
        let (offer, receiver) = watch::channel(Resources::from([(NAME.into(), resource)]));
        let metrics = PluginMetrics::new(&mut Registry::default());
        Self {
            offer,
            folder: SocketDir(socket_dir.clone()),
            calls: mpsc::unbounded_channel().1,
            kubelet: JoinSet::new(),
            _host: AbortOnDropHandle::new(tokio::spawn(run(socket_dir, vec![receiver], metrics))),
            root,
        }
    }

    fn with_kubelet(resource: Arc<dyn Resource>) -> Self {
        let mut node = Self::new(resource);
        node.start_kubelet();
        node
    }

    fn listen(&self, name: &str) -> UnixListener {
        let draft = self.root.path().join("draft");
        let listener = UnixListener::bind(&draft).unwrap();
        fs::create_dir_all(&self.folder.0).unwrap();
        fs::rename(draft, self.folder.0.join(name)).unwrap();
        listener
    }

    fn start_kubelet(&mut self) {
        let listener = self.listen(crate::devices::sockets::KUBELET_SOCKET);
        let (sender, calls) = mpsc::unbounded_channel();
        self.calls = calls;
        let service = TowerToHyperService::new(RegistrationServer::new(FakeKubelet(sender)));
        self.kubelet.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
    }

    /// Dials the next plugin that registers, as the kubelet does, and only then answers it.
    async fn answer(&mut self, answer: Result<(), Status>) -> (RegisterRequest, PluginClient) {
        let (request, reply) = soon(self.calls.recv()).await.unwrap();
        let channel = self.folder.clone().channel(&request.endpoint).await;
        let mut client = PluginClient::new(channel.unwrap());
        client.get_device_plugin_options(Empty {}).await.unwrap();
        reply.send(answer).unwrap();
        (request, client)
    }

    async fn accept(&mut self) -> (PluginClient, Streaming<ListAndWatchResponse>) {
        let (_, mut client) = self.answer(Ok(())).await;
        let lists = client.list_and_watch(Empty {}).await.unwrap();
        (client, lists.into_inner())
    }

    fn offer(&self, name: &str, resource: Arc<dyn Resource>) {
        (self.offer).send_modify(|all| drop(all.insert(name.into(), resource)));
    }
}

async fn next_ids(lists: &mut Streaming<ListAndWatchResponse>) -> Vec<String> {
    let list = soon(lists.message()).await.unwrap().unwrap();
    list.devices.into_iter().map(|device| device.id).collect()
}

fn owned(ids: &[&str]) -> Vec<String> {
    ids.iter().map(|&id| id.into()).collect()
}

async fn allocate(client: &PluginClient, containers: &[&[&str]]) -> Result<usize, Status> {
    let container = |ids: &&[&str]| ContainerAllocateRequest {
        devices_ids: owned(ids),
    };
    let request = AllocateRequest {
        container_requests: containers.iter().map(container).collect(),
    };
    let reply = soon(client.clone().allocate(request)).await?;
    Ok(reply.into_inner().container_responses.len())
}

async fn prefer(
    client: &PluginClient,
    available: &[&str],
    required: &[&str],
    size: i32,
) -> Vec<String> {
    let request = PreferredAllocationRequest {
        container_requests: vec![ContainerPreferredAllocationRequest {
            available_device_i_ds: owned(available),
            must_include_device_i_ds: owned(required),
            allocation_size: size,
        }],
    };
    let reply = soon(client.clone().get_preferred_allocation(request)).await;
    let mut containers = reply.unwrap().into_inner().container_responses;
    containers.remove(0).device_i_ds
}

#[tokio::test]
async fn the_folder_may_come_late_and_be_made_anew() {
    let mut node = ServerFixture::new(fake_resource(&["a"]));
    let mut earlier = Vec::new();
    for _ in 0..2 {
        task::yield_now().await;
        node.start_kubelet();
        let (_, mut lists) = node.accept().await;
        assert_eq!(next_ids(&mut lists).await, ["a"]);
        earlier.push(lists);
        fs::remove_dir_all(node.folder.0.parent().unwrap()).unwrap();
    }
}

#[tokio::test]
async fn it_registers_with_a_new_kubelet_even_while_the_old_one_holds_its_stream() {
    let mut node = ServerFixture::with_kubelet(fake_resource(&["a"]));
    let (_, _held) = node.accept().await;
    node.start_kubelet();
    assert_eq!(next_ids(&mut node.accept().await.1).await, ["a"]);
}

#[tokio::test]
async fn a_socket_that_the_kubelet_takes_to_be_connected_is_not_offered_again() {
    let mut node = ServerFixture::with_kubelet(fake_resource(&["a"]));
    let refusal = Status::unknown("device plugin already connected");
    let (refused, _) = node.answer(Err(refusal)).await;
    let (accepted, _) = node.answer(Ok(())).await;
    assert_ne!(refused.endpoint, accepted.endpoint);
    assert!(!node.folder.0.join(refused.endpoint).exists());
}

#[tokio::test]
async fn a_registration_that_leads_to_no_stream_is_made_again() {
    let mut node = ServerFixture::with_kubelet(fake_resource(&["a"]));
    let (first, _) = node.answer(Ok(())).await;
    assert_eq!(node.answer(Ok(())).await.0, first);
}

#[tokio::test]
async fn the_list_is_sent_again_when_another_plugin_leaves() {
    let mut node = ServerFixture::new(fake_resource(&["a"]));
    let _other = node.listen("other.sock");
    node.start_kubelet();
    let (_, mut lists) = node.accept().await;
    assert_eq!(next_ids(&mut lists).await, ["a"]);
    fs::remove_file(node.folder.0.join("other.sock")).unwrap();
    assert_eq!(next_ids(&mut lists).await, ["a"]);
}

#[tokio::test]
async fn a_resource_that_goes_and_comes_back_is_emptied_first() {
    let mut node = ServerFixture::with_kubelet(fake_resource(&["a"]));
    let (client, mut lists) = node.accept().await;
    assert_eq!(next_ids(&mut lists).await, ["a"]);
    node.offer.send_replace(Resources::new());
    assert!(next_ids(&mut lists).await.is_empty());
    node.offer(NAME, fake_resource(&["b"]));
    assert_eq!(lists.message().await.unwrap(), None);
    drop((client, lists));
    assert_eq!(next_ids(&mut node.accept().await.1).await, ["b"]);
}

#[tokio::test]
async fn a_bad_allocate_fails_alone_and_says_why() {
    let mut node = ServerFixture::with_kubelet(fake_resource(&["a", "b", "bad"]));
    let (client, _lists) = node.accept().await;
    let cases: [(&[&[&str]], _, _); 5] = [
        (&[], Code::InvalidArgument, "no device was asked for"),
        (&[&[]], Code::InvalidArgument, "no device was asked for"),
        (
            &[&["a"], &["z\n"]],
            Code::InvalidArgument,
            r#"there is no device "z\n""#,
        ),
        (
            &[&["a", "a"]],
            Code::InvalidArgument,
            r#"device "a" was asked for twice"#,
        ),
        (
            &[&["bad"]],
            Code::FailedPrecondition,
            r#"device "bad" is unhealthy"#,
        ),
    ];
    for (containers, code, cause) in cases {
        let status = allocate(&client, containers).await.unwrap_err();
        assert_eq!(status.code(), code);
        assert_eq!(status.message(), format!("cannot allocate {NAME}: {cause}"));
    }
    // An init container's devices are used again.
    assert_eq!(allocate(&client, &[&["a"], &["a", "b"]]).await.unwrap(), 2);
}

#[tokio::test]
async fn no_request_for_a_preference_fails() {
    let mut node = ServerFixture::with_kubelet(fake_resource(&["a", "b", "c", "bad"]));
    let (client, _lists) = node.accept().await;
    assert_eq!(prefer(&client, &["a", "b", "c"], &[], 2).await, ["b", "c"]);
    let odd = ["a", "a", "z", "bad"];
    assert_eq!(prefer(&client, &odd, &["c", "c", "z"], 9).await, ["a", "c"]);
    assert_eq!(prefer(&client, &odd, &["c"], -1).await, ["c"]);
    assert!(prefer(&client, &[], &[], 1).await.is_empty());
}

#[tokio::test]
async fn a_resource_that_panics_or_hangs_stalls_nothing_else() {
    let mut node = ServerFixture::with_kubelet(resource_that(&["a", "b"], || panic!("on purpose")));
    let (faulty, mut lists) = node.accept().await;
    next_ids(&mut lists).await;
    assert_eq!(prefer(&faulty, &["a", "b"], &["a"], 2).await, ["a"]);
    let status = allocate(&faulty, &[&["a"]]).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);

    let (release, entered) = (
        Arc::new(Barrier::new(2)),
        Arc::new(tokio::sync::Notify::new()),
    );
    let hang = (release.clone(), entered.clone());
    let hang = move || {
        hang.1.notify_one();
        hang.0.wait();
    };
    node.offer(NAME, resource_that(&["c", "d"], hang));
    next_ids(&mut lists).await;
    let meanwhile = async {
        entered.notified().await;
        node.offer("example.com/other", fake_resource(&["x"]));
        allocate(&node.accept().await.0, &[&["x"]]).await
    };
    let (choice, other) = tokio::join!(prefer(&faulty, &["c", "d"], &["c"], 2), meanwhile);
    assert_eq!((choice, other.unwrap()), (owned(&["c"]), 1));
    release.wait();
}

#[test]
fn a_list_is_cut_to_what_the_kubelet_takes() {
    let id = "GPU-00000000-0000-0000-0000-000000000000::1234";
    let resource = fake_resource(&vec![id; 70_000]);
    let list = wire::list(resource.devices());
    assert!(((4 << 20) - 100..=4 << 20).contains(&list.encoded_len()));
    assert!(list.devices.len() > 60_000);
}

//! The transports' options, and addresses as SPDK writes them.

mod rdma;

use std::io;
use std::net::{IpAddr, SocketAddr};

use millrace::internal::ListenerSpec;
use nvme_spec::{Fabric, Portal};
use nvmf_target::{Listener, Target};
use serde_json::{Value, json};

use self::rdma::RdmaOptions;
use super::{Call, Method, method, sockets};
use crate::error::{Error, Kind};
use crate::params::Params;
use crate::record::key;

pub(super) const METHODS: &[Method] = &[
    method!("nvmf_create_transport", Runtime, create),
    method!("nvmf_get_transports", Runtime, get),
];

const DEFAULT_PORT: u16 = 4420;

/// The limits in effect on every listener of one transport.
#[derive(Clone, Copy)]
pub(crate) struct Transport {
    queue_depth: u16,
    admin_queue_depth: u16,
    io_queues: u16,
    max_transfer: u32,
    in_capsule_len: u32,
    sock_priority: u32,
    place_by_queue: bool,
    /// `None` for TCP.
    rdma: Option<RdmaOptions>,
}

impl Transport {
    pub(super) fn describe(&self) -> Value {
        let mut description = json!({
            "max_queue_depth": self.queue_depth,
            "max_io_qpairs_per_ctrlr": self.io_queues,
            "in_capsule_data_size": self.in_capsule_len,
            "max_io_size": self.max_transfer,
            "max_aq_depth": self.admin_queue_depth,
            "iobuf_small_cache_size": 0,
            "iobuf_large_cache_size": 0,
            "dif_insert_or_strip": false,
            "zcopy": false,
            "abort_timeout_sec": 0,
            "ack_timeout": 0,
            "data_wr_pool_size": 0,
            "disable_command_passthru": true,
            "kas": 1,
            "min_kato": 0,
        });
        let own = match self.rdma {
            Some(rdma) => rdma.describe(),
            None => {
                json!({"trtype": "TCP", "c2h_success": true, "sock_priority": self.sock_priority})
            }
        };
        for (key, value) in own.as_object().into_iter().flatten() {
            description[key] = value.clone();
        }
        description
    }

    /// Call it on a reactor.
    pub(super) fn listen(
        self,
        target: &Target,
        address: SocketAddr,
        advertised: Option<IpAddr>,
    ) -> io::Result<Listener> {
        macro_rules! limited {
            ($options:ty) => {
                (advertised.into_iter().fold(<$options>::new(), <$options>::advertise))
                    .max_queue_depth(self.queue_depth)
                    .max_admin_queue_depth(self.admin_queue_depth)
                    .max_io_queues(self.io_queues)
                    .max_transfer(self.max_transfer as usize)
                    .in_capsule_len(self.in_capsule_len as usize)
            };
        }
        match self.rdma {
            None => {
                let sockets = sockets::options(self.sock_priority, self.place_by_queue);
                nvmf_tcp::listen(
                    target,
                    address,
                    &limited!(nvmf_tcp::ListenOptions).sockets(sockets),
                )
            }
            Some(rdma) => {
                nvmf_rdma::listen(target, address, &rdma.apply(limited!(nvmf_rdma::ListenOptions)))
            }
        }
    }
}

fn any_fabric(trtype: &str) -> Result<Fabric, String> {
    Fabric::named(trtype).ok_or_else(|| format!("{trtype:?} is neither TCP nor RDMA"))
}

/// The transport called `trtype`, or why this build has none.
fn fabric(trtype: &str) -> Result<Fabric, String> {
    match any_fabric(trtype)? {
        Fabric::Rdma if !nvmf_rdma::internal::BUILT => Err(Fabric::RDMA_NOT_BUILT.into()),
        found => Ok(found),
    }
}

async fn create(mut call: Call) -> Result<Value, Error> {
    let params = &mut call.params;
    let trtype: String = params.required("trtype")?;
    let fabric = fabric(&trtype)
        .map_err(|cause| Kind(Kind::INTERNAL.0, "Failed to create transport").because(cause))?;
    let rdma = (fabric == Fabric::Rdma).then(|| RdmaOptions::read(params)).transpose()?;
    // Each defaults to the most that the target can do, but for those that cost RDMA pinned memory.
    let mut limit = |key, least: u32, on_rdma: u32, most: u32| {
        let given = params.optional::<u32>(key)?.filter(|&value| value > 0 || least == 0);
        let default = if rdma.is_some() { on_rdma } else { most };
        Ok::<_, Error>(given.map_or(default, |value| value.clamp(least, most)))
    };
    let transport = Transport {
        queue_depth: limit("max_queue_depth", 2, 128, 1024)? as u16,
        admin_queue_depth: limit("max_aq_depth", 32, 128, 256)? as u16,
        // The older parameter counts the admin queue too.
        io_queues: limit("max_io_qpairs_per_ctrlr", 1, 128, 128)?
            .min(limit("max_qpairs_per_ctrlr", 2, 129, 129)? - 1) as u16,
        max_transfer: 1 << limit("max_io_size", 8192, 4 << 20, 4 << 20)?.ilog2(),
        in_capsule_len: limit("in_capsule_data_size", 0, 4096, 16 << 10)? / 16 * 16,
        sock_priority: params.optional("sock_priority")?.unwrap_or(0),
        place_by_queue: sockets::places_by_queue(&call.control.state().records),
        rdma,
    };
    params.only("tgt_name", "nvmf_tgt")?;
    params.refuse(&["dif_insert_or_strip"], "protection information")?;
    params.refuse(&["masked_oncs", "masked_fuses"], "withholding commands from hosts")?;
    if rdma.is_none_or(|rdma| !rdma.bounds_buffers()) {
        params.tuning(&["io_unit_size", "num_shared_buffers", "buf_cache_size"]);
    }
    params.tuning(&["iobuf_small_cache_size", "iobuf_large_cache_size"]);
    params.tuning(&[
        "abort_timeout_sec",
        "acceptor_poll_rate",
        "ack_timeout",
        "kas",
        "min_kato",
        "zcopy",
        "disable_command_passthru",
    ]);
    params.tuning(&["c2h_success", "control_msg_num"]);
    // Clients send the options of other transports too.
    if rdma.is_none() {
        params.tuning(&["no_srq", "max_srq_depth", "acceptor_backlog"]);
    }
    params.tuning(&["num_cqe", "no_wr_batching", "data_wr_pool_size"]);
    params.tuning(&["disable_mappable_bar0", "disable_adaptive_irq", "disable_shadow_doorbells"]);
    params.finish()?;

    let _turn = call.turn().await?;
    if call.control.state().transports.contains_key(&fabric) {
        return Err(Error::new(
            Kind::INTERNAL.0,
            format!("Transport type '{trtype}' already exists"),
        ));
    }
    call.save([(key::transport(fabric), Some(call.record()))]).await?;
    call.control.state().transports.insert(fabric, transport);
    Ok(true.into())
}

/// What is in effect, whatever was asked for.
async fn get(mut call: Call) -> Result<Value, Error> {
    let trtype: Option<String> = call.params.optional("trtype")?;
    call.params.only("tgt_name", "nvmf_tgt")?;
    call.params.finish()?;
    let state = call.control.state();
    let Some(trtype) = trtype else {
        return Ok(state.transports.values().map(Transport::describe).collect());
    };
    match Fabric::named(&trtype).and_then(|fabric| state.transports.get(&fabric)) {
        Some(transport) => Ok(json!([transport.describe()])),
        None => Err(Kind::NO_DEVICE.because(format!("transport {trtype:?} has not been created"))),
    }
}

/// The address in `trtype`, `adrfam`, `traddr` and `trsvcid`, before any name in it is resolved.
#[derive(Clone)]
pub(crate) struct Address {
    pub(super) fabric: Fabric,
    host: String,
    port: u16,
    /// What `adrfam` says, if it was given.
    is_ipv6: Option<bool>,
}

impl Address {
    pub(super) fn read(params: &mut Params) -> Result<Self, Error> {
        Self::read_on(params, fabric)
    }

    /// One that only hosts will use, so that this build need not have its transport.
    pub(super) fn read_foreign(params: &mut Params) -> Result<Self, Error> {
        Self::read_on(params, any_fabric)
    }

    fn read_on(
        params: &mut Params,
        fabric: fn(&str) -> Result<Fabric, String>,
    ) -> Result<Self, Error> {
        let trtype: String = params.required("trtype")?;
        let fabric = fabric(&trtype).map_err(|cause| params.invalid("trtype", cause))?;
        let traddr: String = params.required("traddr")?;
        let host = traddr.trim_start_matches('[').trim_end_matches(']').to_owned();
        let port = params.port("trsvcid")?.unwrap_or(DEFAULT_PORT);
        let address = Self { fabric, host, port, is_ipv6: None };
        address.spec().map_err(|cause| params.invalid("traddr", cause))?;
        let family = params.optional::<String>("adrfam")?.map(|family| family.to_ascii_lowercase());
        match (family.as_deref(), address.host.parse::<IpAddr>()) {
            (Some("ipv4"), Ok(IpAddr::V6(_))) | (Some("ipv6"), Ok(IpAddr::V4(_))) => {
                Err(params.invalid("adrfam", format!("{traddr} is of the other family")))
            }
            (None, _) => Ok(address),
            (Some(family @ ("ipv4" | "ipv6")), _) => {
                Ok(Self { is_ipv6: Some(family == "ipv6"), ..address })
            }
            (Some(other), _) => {
                Err(params.invalid("adrfam", format!("{other:?} is neither IPv4 nor IPv6")))
            }
        }
    }

    fn spec(&self) -> Result<ListenerSpec, millrace::ParseSpecError> {
        let Self { host, port, .. } = self;
        if host.contains(':') {
            format!("tcp://[{host}]:{port}")
        } else {
            format!("tcp://{host}:{port}")
        }
        .parse()
    }

    pub(super) async fn resolve(&self) -> io::Result<SocketAddr> {
        if let Ok(ip) = self.host.parse() {
            return Ok(SocketAddr::new(ip, self.port));
        }
        let spec = self.is_ipv6.into_iter().fold(self.spec()?, ListenerSpec::in_family);
        reactor_runtime::spawn_blocking(move || spec.resolve()).await?
    }

    pub(super) fn describe(&self) -> Value {
        let adrfam = if self.is_ipv6.unwrap_or(self.host.contains(':')) { "IPv6" } else { "IPv4" };
        json!({"trtype": self.fabric.trtype(), "adrfam": adrfam, "traddr": self.host, "trsvcid": self.port.to_string()})
    }
}

impl From<Portal> for Address {
    fn from(Portal { fabric, address }: Portal) -> Self {
        let host = match address {
            SocketAddr::V6(scoped) if scoped.scope_id() != 0 => {
                format!("{}%{}", scoped.ip(), scoped.scope_id())
            }
            _ => address.ip().to_string(),
        };
        Self { fabric, host, port: address.port(), is_ipv6: None }
    }
}

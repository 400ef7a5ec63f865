//! Services and EndpointSlices, cut down to what routing and DNS need, and kept current.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use crate::api::Update;
use crate::api::events::Subject;
use crate::control::key;
use crate::model::{FromJson, IntOrString, Object, Protocol, StringMap};
use crate::sys::clock::Timestamp;
use crate::sys::printable;

const SERVICE_NAME: &str = "kubernetes.io/service-name";
const OTHER_PROXY: &str = "service.kubernetes.io/service-proxy-name";
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const TOPOLOGY_MODE: &str = "service.kubernetes.io/topology-mode";

views! {
    pub struct Spec {
        kind as "type": String,
        selector: StringMap,
        cluster_ip as "clusterIP": String,
        cluster_ips as "clusterIPs": Vec<String>,
        external_ips as "externalIPs": Vec<String>,
        external_name: String,
        ports: Vec<Port>,
        session_affinity: String,
        session_affinity_config: AffinityConfig,
        internal_traffic_policy: String,
        external_traffic_policy: String,
        traffic_distribution: String,
        health_check_node_port: u16,
        publish_not_ready_addresses: bool,
        load_balancer_class: String,
        load_balancer_ip as "loadBalancerIP": String,
        load_balancer_source_ranges: Vec<String>,
    }

    pub struct AffinityConfig {
        client_ip as "clientIP": ClientAffinity,
    }

    pub struct ClientAffinity {
        timeout_seconds: Option<u32>,
    }

    pub struct Port {
        name: String,
        protocol: Protocol,
        /// Zero in a slice that gives none.
        port: u16,
        node_port: u16,
        target_port: Option<IntOrString>,
    }

    pub struct Ingress {
        ip: String,
        ip_mode: String,
    }

    pub struct Slice {
        address_type: String,
        ports: Vec<Port>,
        endpoints: Vec<Endpoint>,
    }

    pub struct Endpoint {
        addresses: Vec<String>,
        conditions: Conditions,
        hostname: String,
        node_name: String,
    }

    pub struct Conditions {
        ready: Option<bool>,
    }
}

pub struct Service {
    pub namespace: String,
    pub name: String,
    pub subject: Subject,
    pub created: Option<Timestamp>,
    pub spec: Spec,
    pub ingress: Vec<Ingress>,
    pub has_other_proxy: bool,
}

impl Service {
    fn read(object: &Object) -> Option<Self> {
        let (value, metadata) = (object.to_value(), &object.metadata);
        let mut spec: Spec = view(object, &value["spec"])?;
        if spec.load_balancer_source_ranges.is_empty() {
            let ranges = metadata.annotation(SOURCE_RANGES).split(',').filter(|range| !range.trim().is_empty());
            spec.load_balancer_source_ranges = ranges.map(String::from).collect();
        }
        if metadata.annotation(TOPOLOGY_MODE).eq_ignore_ascii_case("auto") {
            spec.traffic_distribution = "Auto".into();
        }
        Some(Self {
            namespace: metadata.namespace.clone(),
            name: metadata.name.clone(),
            subject: Subject::object(object),
            created: metadata.creation_timestamp,
            spec,
            ingress: view(object, &value["status"]["loadBalancer"]["ingress"])?,
            has_other_proxy: metadata.labels.contains_key(OTHER_PROXY),
        })
    }

    pub fn cluster_ip(&self) -> Option<Ipv4Addr> {
        self.spec.cluster_ips.iter().chain([&self.spec.cluster_ip]).find_map(|ip| ip.parse().ok())
    }

    pub fn is_balancer(&self) -> bool {
        self.spec.kind == "LoadBalancer"
    }
}

impl Slice {
    /// Each with the address that counts, which is its first.
    pub fn ready(&self) -> impl Iterator<Item = (Ipv4Addr, &Endpoint)> {
        let ready =
            self.endpoints.iter().filter(|it| self.address_type == "IPv4" && it.conditions.ready != Some(false));
        ready.filter_map(|endpoint| Some((endpoint.addresses.first()?.parse().ok()?, endpoint)))
    }
}

fn view<T: FromJson + Default>(object: &Object, value: &serde_json::Value) -> Option<T> {
    let complain =
        |error: &_| log::warn!("{}", printable(&format!("{} {}: {error}", object.kind, key(&object.metadata))));
    T::read(value).inspect_err(complain).ok()
}

#[derive(Default)]
pub struct Known {
    /// By `namespace/name`.
    pub services: BTreeMap<String, Service>,
    /// By `namespace/service/name`, so that a Service's are together.
    slices: BTreeMap<String, Slice>,
    /// The Services, and the slices.
    listed: [bool; 2],
}

impl Known {
    pub fn is_listed(&self) -> bool {
        self.listed == [true; 2]
    }

    pub fn slices_of(&self, service: &Service) -> impl Iterator<Item = &Slice> {
        // `0` follows `/`.
        let bound = |end| format!("{}/{}{end}", service.namespace, service.name);
        self.slices.range(bound('/')..bound('0')).map(|(_, slice)| slice)
    }

    pub fn update_services(&mut self, update: Update) {
        match update {
            Update::Listed(objects) => {
                (self.services, self.listed[0]) = (BTreeMap::new(), true);
                objects.into_iter().for_each(|object| self.update_services(Update::Put(object)));
            }
            Update::Put(object) => match Service::read(&object) {
                Some(service) => _ = self.services.insert(key(&object.metadata), service),
                None => self.update_services(Update::Deleted(object)),
            },
            Update::Deleted(object) => _ = self.services.remove(&key(&object.metadata)),
        }
    }

    pub fn update_slices(&mut self, update: Update) {
        match update {
            Update::Listed(objects) => {
                (self.slices, self.listed[1]) = (BTreeMap::new(), true);
                objects.iter().for_each(|object| self.add_slice(object));
            }
            Update::Put(object) => {
                self.remove_slice(&object);
                self.add_slice(&object);
            }
            Update::Deleted(object) => self.remove_slice(&object),
        }
    }

    fn add_slice(&mut self, object: &Object) {
        let metadata = &object.metadata;
        if let (Some(service), Some(slice)) = (metadata.labels.get(SERVICE_NAME), view(object, &object.to_value())) {
            self.slices.insert(format!("{}/{service}/{}", metadata.namespace, metadata.name), slice);
        }
    }

    /// Its label may have changed, so it may be under any Service.
    fn remove_slice(&mut self, Object { metadata, .. }: &Object) {
        let (start, end) = (format!("{}/", metadata.namespace), format!("/{}", metadata.name));
        self.slices.retain(|key, _| !(key.starts_with(&start) && key.ends_with(&end)));
    }
}

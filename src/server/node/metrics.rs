//! Writes usage in the kubelet's formats: the Summary API and Prometheus text.

use serde_json::Value;

use crate::node::Node;
use crate::node::stats::{self, Consumer, Stats};
use crate::sys::clock::Timestamp;
use crate::sys::{KUBERNETES_VERSION, VERSION, heap};

/// `/stats/summary`. A figure that the kernel does not count is left out.
pub fn summary(stats: &Stats) -> String {
    let mut node = consumer_json(&stats.node, stats.time);
    node["nodeName"] = stats.node.name.as_str().into();
    if let Some(working_set) = stats.node.usage.working_set_bytes {
        node["memory"]["availableBytes"] = stats.memory_total.saturating_sub(working_set).into();
    }
    let (bytes, inodes) = stats.storage;
    let storage = [
        ("availableBytes", Some(bytes.available)),
        ("capacityBytes", Some(bytes.total)),
        ("usedBytes", bytes.total.checked_sub(bytes.available)),
        ("inodesFree", Some(inodes.available)),
        ("inodes", Some(inodes.total)),
        ("inodesUsed", inodes.total.checked_sub(inodes.available)),
    ];
    node["fs"] = figures(stats.time, &storage);
    node["runtime"]["imageFs"] = figures(stats.time, &[storage[0], storage[1], storage[3], storage[4]]);
    let ids = stats.process_ids;
    let limits = [("maxpid", Some(ids.total)), ("curproc", ids.total.checked_sub(ids.available))];
    node["rlimit"] = figures(stats.time, &limits);

    let mut json = format!(r#"{{"node":{node},"pods":["#);
    for (index, pod) in stats.pods.iter().enumerate() {
        let mut value = consumer_json(&pod.pod, stats.time);
        for (key, text) in [("name", &pod.pod.name), ("namespace", &pod.namespace), ("uid", &pod.uid)] {
            value["podRef"][key] = text.as_str().into();
        }
        if let Some(count) = pod.pod.usage.pids {
            value["process_stats"]["process_count"] = count.into();
        }
        let containers = pod.containers.iter().map(|container| {
            let mut value = consumer_json(container, stats.time);
            value["name"] = container.name.as_str().into();
            value
        });
        value["containers"] = Value::Array(containers.collect());
        json += &format!("{}{value}", if index == 0 { "" } else { "," });
    }
    json + "]}\n"
}

fn consumer_json(consumer: &Consumer, time: Timestamp) -> Value {
    let (usage, mut value) = (consumer.usage, Value::Null);
    value["startTime"] = consumer.started.map(|time| time.to_string()).into();
    value["cpu"] = figures(time, &[("usageNanoCores", consumer.nano_cores), ("usageCoreNanoSeconds", usage.cpu_nanos)]);
    let memory = [
        ("usageBytes", usage.memory_bytes),
        ("workingSetBytes", usage.working_set_bytes),
        ("rssBytes", usage.rss_bytes),
    ];
    value["memory"] = figures(time, &memory);
    value
}

fn figures(time: Timestamp, figures: &[(&str, Option<u64>)]) -> Value {
    let mut value = Value::Null;
    value["time"] = time.to_string().into();
    for &(name, figure) in figures {
        if let Some(figure) = figure {
            value[name] = figure.into();
        }
    }
    value
}

/// `/metrics/resource`. metrics-server drops a sample that has no timestamp.
pub fn resources(stats: &Stats) -> String {
    let (mut pods, mut containers) = (Vec::new(), Vec::new());
    for pod in &stats.pods {
        let of_pod = [("namespace", pod.namespace.as_str()), ("pod", &pod.pod.name)];
        pods.push((labels(&of_pod), &pod.pod));
        for container in &pod.containers {
            containers.push((labels(&[("container", &container.name), of_pod[0], of_pod[1]]), container));
        }
    }
    let millis = stats.time.seconds.saturating_mul(1000).saturating_add((stats.time.nanos / 1_000_000).into());
    let mut text = String::new();
    for (level, consumers) in
        [("container", &containers), ("node", &vec![(String::new(), &stats.node)]), ("pod", &pods)]
    {
        let mut add = |name: &str, help: &str, figure: fn(&Consumer) -> Option<String>| {
            let samples =
                consumers.iter().filter_map(|(labels, one)| Some(format!("{labels} {} {millis}", figure(one)?)));
            family(&mut text, &format!("{level}_{name}"), help, &samples.collect::<Vec<_>>());
        };
        add("cpu_usage_seconds_total", "CPU time used", |one| one.usage.cpu_nanos.map(seconds));
        add("memory_working_set_bytes", "Memory in use", |one| Some(one.usage.working_set_bytes?.to_string()));
        if level == "container" {
            add("start_time_seconds", "When it started, since 1970", |one| Some(one.started?.seconds.to_string()));
        }
    }
    let is_incomplete = containers.iter().any(|(_, container)| container.usage.cpu_nanos.is_none());
    let sample = format!(" {}", u8::from(is_incomplete));
    family(&mut text, "resource_scrape_error", "1 if a container could not be measured", &[sample]);
    text
}

/// `/metrics`.
pub fn agent(node: &Node) -> String {
    let (pods, usage, mut text) = (node.pods(), stats::agent_usage(), String::new());
    let runs = || pods.iter().flat_map(|view| &view.runtime.containers);
    let in_state = |state, running| {
        format!("{} {}", labels(&[("container_state", state)]), runs().filter(|run| run.running == running).count())
    };
    let running_pods = pods.iter().filter(|view| view.runtime.containers.iter().any(|run| run.running)).count();
    let build = labels(&[("kubernetes_version", KUBERNETES_VERSION), ("version", VERSION)]);
    let mut add = |name, help, samples: &[String]| family(&mut text, name, help, samples);
    add("coracle_build_info", "The agent's version", &[build + " 1"]);
    add(
        "coracle_heap_allocations_total",
        "Heap blocks that the agent asked for",
        &[format!(" {}", heap::allocations())],
    );
    add("coracle_heap_bytes", "Size of the agent's heap blocks in use", &[format!(" {}", heap::bytes_in_use())]);
    add("kubelet_node_name", "The node's name", &[labels(&[("node", &node.facts().name)]) + " 1"]);
    add("kubelet_running_containers", "Containers by state", &[in_state("exited", false), in_state("running", true)]);
    add("kubelet_running_pods", "Pods with a container running", &[format!(" {running_pods}")]);
    let cpu = usage.cpu_nanos.map(|nanos| format!(" {}", seconds(nanos)));
    add("process_cpu_seconds_total", "The agent's CPU time", cpu.as_slice());
    let memory = usage.rss_bytes.map(|bytes| format!(" {bytes}"));
    add("process_resident_memory_bytes", "The agent's resident memory", memory.as_slice());
    text
}

/// Each sample is what follows the name.
fn family(text: &mut String, name: &str, help: &str, samples: &[String]) {
    if !samples.is_empty() {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        *text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }
    for sample in samples {
        *text += &format!("{name}{sample}\n");
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let mut text = String::new();
    for (name, value) in pairs {
        let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        text += &format!("{}{name}=\"{value}\"", if text.is_empty() { '{' } else { ',' });
    }
    text + "}"
}

fn seconds(nanos: u64) -> String {
    format!("{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_cannot_forge_a_sample() {
        assert_eq!(super::labels(&[("a", "x\"} 1\n\\"), ("b", "")]), r#"{a="x\"} 1\n\\",b=""}"#);
    }
}

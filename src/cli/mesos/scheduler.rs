//! `coracle mesos scheduler`: its flags, and the command line that it gives its executors.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::api::CONFIG_MAPS;
use crate::cli::controller::lead;
use crate::cli::flags::Flags;
use crate::mesos::scheduler::shell::{self, Masters};
use crate::mesos::scheduler::{Defaults, Settings, Template, read_static_pods};
use crate::mesos::wire::Endpoint;
use crate::model::Quantity;
use crate::model::validate::names;
use crate::net::tls::{self, MAX_PEM_BYTES, Trust};
use crate::sys::{Context, Error, Result, files};

const HELP: &str = "\
Places a cluster's pods by the offers of a Mesos master. An executor on each agent runs them.

Usage: coracle mesos scheduler --master URL --kubeconfig FILE --executor-kubeconfig FILE [FLAGS]

Mesos:
      --master URL                 Such as http://master:5050; repeatable
      --master-ca-file FILE        Whom to trust for https [the machine's authorities]
      --principal NAME, --secret-file FILE
                                   For a master that authenticates frameworks
      --role ROLE                  Also be offered the resources reserved for this role
Cluster:
      --kubeconfig FILE            The scheduler's own credentials
      --scheduler-name NAME        Take the pods with this schedulerName [default-scheduler]
      --namespace NAME             For its framework id and its lease [kube-system]
      --default-cpu QUANTITY       For a container that names neither request nor limit [250m]
      --default-memory QUANTITY    [64Mi]
Executors:
      --executor-path PATH         This program, on the agents [its path here]
      --executor-kubeconfig PATH   The executors' credentials, on the agents
      --executor-arg ARG           One more argument for `coracle mesos executor`; repeatable
      --static-pods DIR            Pods for every executor to run; read once, at the start
      --launch-grace TIME          Delete a pod that is not running by then; 0 for never [5mins]
      --idle-timeout TIME          An executor exits after this long without a task; 0 for never [20mins]
";

#[derive(Default)]
struct Given {
    masters: Vec<Endpoint>,
    ca_file: Option<PathBuf>,
    principal: Option<String>,
    secret_file: Option<PathBuf>,
    role: Option<String>,
    kubeconfig: Option<PathBuf>,
    name: Option<String>,
    namespace: Option<String>,
    defaults: Defaults,
    program: Option<PathBuf>,
    executor_kubeconfig: Option<String>,
    arguments: Vec<String>,
    static_pods: Option<PathBuf>,
}

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let Some(mut given) = read(&mut flags)? else { return crate::cli::print(HELP) };
    let needed = |flag: &str| flags.misuse(format!("{flag} is needed"));
    given.masters.first().ok_or_else(|| needed("--master"))?;
    let kubeconfig = given.kubeconfig.ok_or_else(|| needed("--kubeconfig"))?;
    let executor_kubeconfig = given.executor_kubeconfig.ok_or_else(|| needed("--executor-kubeconfig"))?;
    let program = given.program.map_or_else(std::env::current_exe, Ok).context(|| "cannot find this program")?;
    if !program.is_absolute() || !Path::new(&executor_kubeconfig).is_absolute() {
        return Err(
            flags.misuse("--executor-path and --executor-kubeconfig are paths on the agents, and must be absolute")
        );
    }
    given.arguments.insert(0, format!("--kubeconfig={executor_kubeconfig}"));
    // An executor that refused its flags could say so only in its sandbox, on some agent.
    super::executor::check(&given.arguments).map_err(|error| error.during("--executor-arg"))?;
    let static_pods = given.static_pods.map(|folder| read_static_pods(&folder, given.defaults)).transpose()?;
    let executor = Template::new(&program.to_string_lossy(), &given.arguments, &static_pods.unwrap_or_default())?;

    if let Some(path) = &given.ca_file {
        let pem = files::read(path, MAX_PEM_BYTES)?.ok_or_else(|| Error::new("there is no such file"));
        let authorities = pem.and_then(|pem| tls::certificates(&pem)).cannot("read", path)?;
        given.masters.iter_mut().for_each(|master| master.options.trust = Trust::Only(authorities.clone()));
    }
    if given.secret_file.is_some() && given.principal.is_none() {
        return Err(needed("With --secret-file, --principal"));
    }
    let masters = Masters { endpoints: given.masters, login: given.principal.clone().zip(given.secret_file) };
    masters.authorization()?;
    let name = given.name.unwrap_or_else(|| "default-scheduler".into());
    let (namespace, own_name) =
        (given.namespace.unwrap_or_else(|| "kube-system".into()), format!("coracle-mesos-{name}"));
    names::dns_subdomain(&own_name).map_err(|fault| flags.misuse(format!("--scheduler-name {name:?}: {fault}")))?;
    names::dns_label(&namespace).map_err(|fault| flags.misuse(format!("--namespace {namespace:?}: {fault}")))?;
    let role = given.role.unwrap_or_else(|| "*".into());
    let settings = Settings { name, role, principal: given.principal, defaults: given.defaults, executor };

    let record = CONFIG_MAPS.named(&namespace, &own_name);
    lead(&kubeconfig, &namespace, &own_name, &|context| Box::pin(shell::run(context, &settings, &masters, &record)))
}

fn read(flags: &mut Flags) -> Result<Option<Given>> {
    let mut given = Given::default();
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "--master" => {
                let master = Endpoint::new(&flags.text()?, "scheduler");
                given.masters.push(master.map_err(|error| flags.misuse(error.during("--master")))?);
            }
            "--master-ca-file" => given.ca_file = Some(flags.path()?),
            "--principal" => given.principal = Some(flags.text()?),
            "--secret-file" => given.secret_file = Some(flags.path()?),
            "--role" => given.role = Some(flags.text()?),
            "--kubeconfig" => given.kubeconfig = Some(flags.path()?),
            "--scheduler-name" => given.name = Some(flags.text()?),
            "--namespace" => given.namespace = Some(flags.text()?),
            flag @ "--default-cpu" => given.defaults.cpu = quantity(flags, flag)?,
            flag @ "--default-memory" => given.defaults.memory = quantity(flags, flag)?,
            "--executor-path" => given.program = Some(flags.text()?.into()),
            "--executor-kubeconfig" => given.executor_kubeconfig = Some(flags.text()?),
            "--executor-arg" => given.arguments.push(flags.text()?),
            "--static-pods" => given.static_pods = Some(flags.path()?),
            flag @ ("--launch-grace" | "--idle-timeout") => {
                given.arguments.push(format!("{flag}={}", super::duration(flags, flag)?.1));
            }
            "-h" | "--help" => return Ok(None),
            _ => return Err(flags.unexpected()),
        }
    }
    Ok(Some(given))
}

fn quantity(flags: &mut Flags, flag: &str) -> Result<Quantity> {
    let text = flags.text()?;
    let quantity = Quantity::parse(&text).filter(|quantity| quantity.milli() > 0);
    quantity.ok_or_else(|| flags.misuse(format!("{flag} {text:?} is not a quantity above zero, such as 100m or 64Mi")))
}

"""NeMo's script. It imports no torch until its config, its prompts and its ports are known to be good."""

import logging
import sys

from nemo_inference.cluster import launcher
from nemo_inference.compat import prompts, script_config, web_server
from nemo_inference.frontend.logs import log_only_errors, set_up_log
from nemo_inference.frontend.startup import enter_rank, one_line_errors, quick_start
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy

log = logging.getLogger("nemo_inference.compat")


def main() -> None:
    with one_line_errors():
        set_up_log()
        enter_rank()
        config, web = script_config.read(sys.argv[1:])
        leads = launcher.leads(config.trainer.num_nodes)
        set_up_log() if leads else log_only_errors()
        sentences = {} if config.server else prompts.gather(config)
        listener = Listener(config.host, config.port) if config.server and leads else None
        page = web_server.add_page(listener, web) if listener and web else None
        if listener and not Policy.from_environment().api_key and listener.is_on_every_interface:
            log.warning(
                "host=%s serves every network interface, with no authentication; host=127.0.0.1 does not",
                config.host,
            )
        log.info("loading %s", config.model)
        with quick_start():
            from nemo_inference.compat import script_run

            trainer, runtime = script_run.load(config)
        if page:
            log.info("the page is at %s", page)
        if config.server:
            runtime.serve(runtime.open_app(), listener)
        script_run.predict(trainer, runtime, sentences, config.inference)


if __name__ == "__main__":
    main()

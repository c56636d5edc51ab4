"""The providers of one config, and which of them a URL belongs to."""

import logging
import os
import re
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from resilience.config.known import KNOWN_PROVIDERS, base_url_from_environment
from resilience.config.schema import Config, Credential, ProviderConfig, known_provider
from resilience.config.urls import origin_of
from resilience.failures.rules import UserRule
from resilience.policy.keys import NO_KEY, Key
from resilience.runtime.recent import Recent
from resilience.runtime.secrets import clean_key, fingerprint, printable

if TYPE_CHECKING:
    from resilience.clouds.cloud import Cloud

_NO_SETTINGS = ProviderConfig.model_construct()


def _host(origin: str) -> str:
    """The host and any unusual port, with one name for this machine."""
    host = re.sub(r"^\w+://|:(80|443)$", "", origin)
    return re.sub(r"^(127\.0\.0\.1|\[::1\]|0\.0\.0\.0)(?=:|$)", "localhost", host)


def _cloud_for(settings: ProviderConfig) -> "Cloud | None":
    if settings.cloud is None:
        return None
    from resilience.clouds.lookup import cloud_for

    return cloud_for(settings)


class Provider:
    def __init__(
        self,
        name: str,
        base_url: str,
        settings: ProviderConfig = _NO_SETTINGS,
        rules: tuple[UserRule, ...] = (),
    ) -> None:
        known = known_provider(name, settings)
        self.name = name
        self.cloud = _cloud_for(settings)
        self.base_url = base_url = self.cloud.base_url if self.cloud else base_url
        self.origin = origin_of(base_url)
        self.path = urlsplit(base_url).path
        self.site = f"{name}@{self.origin}"
        self.settings = settings
        self.max_in_flight = settings.max_in_flight
        self.rules = rules
        self.apis: tuple[str, ...] = settings.api or (known.apis if known else ())
        self.key_variables = known.key_variables if known else ()
        self.headers = {k: v.get_secret_value() for k, v in settings.headers.items()}
        keys = (self._key(n, credential) for n, credential in enumerate(settings.credentials, 1))
        unique: dict[str, Key] = {}
        for key in keys:
            unique.setdefault(key.id, key)
        self.keys = tuple(unique.values())

    def __repr__(self) -> str:
        return f"Provider({self.name})"

    def _key(self, number: int, credential: Credential) -> Key:
        label = credential.label or f"{self.name}#{number}"
        if callable(credential.key):
            return Key(f"source:{number}", label, None, credential.quota_group, credential.key)
        return Key.of(credential.key.get_secret_value(), label, credential.quota_group)

    def fallback_keys(self) -> tuple[Key, ...]:
        """Empty if the provider needs a key and has none."""
        if self.cloud and not self.keys:
            source = self.cloud.source
            return (Key(fingerprint(source.identity), source.label, source=source),)
        if self.keys or not self.key_variables:
            return self.keys or (NO_KEY,)
        for variable in self.key_variables:
            try:
                secret = clean_key(os.environ.get(variable, ""))
            except ValueError:
                continue
            return (Key.of(secret, variable),)
        return ()

    def owns(self, path: str) -> bool:
        if self.cloud:
            return self.cloud.owns(self.origin + path)
        return path == self.path or path.startswith(self.path + "/")


class Providers:
    def __init__(self, config: Config) -> None:
        self._rules = config.rules
        self.by_name: dict[str, Provider] = {}
        self._by_origin: dict[str, list[Provider]] = {}
        self._moved: dict[tuple[str, str], Provider] = {}
        self._warned: Recent[str, bool] = Recent(1024)
        self._configured = frozenset(config.providers)
        for name in dict.fromkeys([*config.providers, *KNOWN_PROVIDERS]):
            settings = config.providers.get(name, _NO_SETTINGS)
            base_url = settings.base_url or (
                "" if settings.cloud else KNOWN_PROVIDERS[name].base_url
            )
            provider = self.by_name[name] = Provider(name, base_url, settings, self.rules_for(name))
            self._by_origin.setdefault(provider.origin, []).append(provider)
        self.secrets = frozenset(
            secret
            for provider in self.by_name.values()
            for secret in (*(key.secret for key in provider.keys), *provider.headers.values())
            if secret
        )

    def as_fallback(self, provider: Provider, primary: Provider) -> Provider:
        """A key from the environment goes where the environment says, as it would in the SDK."""
        name, known = provider.name, known_provider(provider.name, provider.settings)
        is_configured = provider.keys or provider.settings.base_url
        url = base_url_from_environment(known) if known and not is_configured else None
        if not (known and url):
            return provider
        if origin_of(url) == primary.origin:
            self.warn_once(
                f"{known.url_variable} names the primary's own address, so the fallback {name} "
                f"goes to {provider.base_url}. Set providers.{name}.base_url to choose its address."
            )
            return provider
        return self._moved.setdefault(
            (name, url), Provider(name, url, provider.settings, provider.rules)
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.put(message, True)
            logging.getLogger("resilience").warning("%s", printable(message))

    def rules_for(self, name: str | None) -> tuple[UserRule, ...]:
        return tuple(
            UserRule(rule.reason, frozenset(rule.status), rule.code, rule.contains)
            for rule in self._rules
            if rule.provider in (None, name)
        )

    def match(self, origin: str, path: str, api: str | None) -> Provider:
        """The provider with the longest prefix, or one made up for an origin that has none."""
        owners = [provider for provider in self._by_origin.get(origin, ()) if provider.owns(path)]
        if not owners:
            self._warn_of_near_miss(origin, path)
            name = origin.partition("://")[2].removesuffix(":443").removesuffix(":80")
            return self.stranger(name, origin)
        return max(owners, key=lambda p: (p.name in self._configured, len(p.path), api in p.apis))

    def _warn_of_near_miss(self, origin: str, path: str) -> None:
        """A provider that the client only just misses would lose its keys and chain in silence."""
        for provider in map(self.by_name.__getitem__, self._configured):
            is_alias = provider.origin != origin and _host(provider.origin) == _host(origin)
            if is_alias and provider.owns(path):
                self.warn_once(
                    f"a client calls {origin}, but providers.{provider.name} is at "
                    f"{provider.origin}, so its keys and chains are not used. Spell both alike."
                )

    def stranger(self, name: str, origin: str) -> Provider:
        provider = Provider(name, origin, rules=self.rules_for(None))
        provider.apis = ()  # A host may be called "ollama" without being the known one.
        return provider

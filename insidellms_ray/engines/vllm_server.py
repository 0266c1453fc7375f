"""The client of `vllm serve`, which also continues raw text and scores continuations, as local engines do."""

from array import array
from typing import Any

from insidellms_ray.engines.contract import (
    GenerateRequest,
    LoglikelihoodRequest,
    Prompt,
    Reply,
    Request,
    SamplingParams,
)
from insidellms_ray.engines.hosted import JSONSchema, OpenAIEngine, to_messages
from insidellms_ray.engines.prompt_encoder import ScoringJob, Span, count_common_prefix
from insidellms_ray.errors import ItemError


class VLLMServerEngine(OpenAIEngine):
    def _send_to_server(self, request: Request) -> Reply:
        if not isinstance(request, LoglikelihoodRequest):
            return super()._send_to_server(request)
        settings = SamplingParams.from_options(request.options)
        prompts, spans = [], []
        for index, (context, continuation) in enumerate(request.pairs):
            if not index or context != request.pairs[index - 1][0]:
                text, is_raw = self._render_prompt(context, settings)
                context_ids = self._fetch_token_ids(text.rstrip(), is_raw)
                prompts.append(text)
            token_ids = self._fetch_token_ids(text + continuation, is_raw)
            start = count_common_prefix(context_ids.tobytes(), token_ids.tobytes())
            if not 0 < start < len(token_ids):
                raise ItemError("A vLLM server cannot score with an empty context or continuation.")
            spans.append(Span(token_ids.tolist(), start))
        job = ScoringJob(prompts[0] if prompts else "", spans, with_greedy=request.with_greedy)
        rows = self._request_prompt_logprobs(spans) if spans else []
        reply = job.build_reply(
            [sum(token["logprob"] for token in row) for row in rows],
            sum(len(span.token_ids) for span in spans),
            [all(token["rank"] == 1 for token in row) for row in rows],
        )
        if isinstance(reply, ItemError):
            raise reply
        return reply

    def _request_completion(
        self, request: GenerateRequest, settings: SamplingParams, json_schema: JSONSchema | None
    ) -> Reply:
        if settings.chat_template is not False or not isinstance(request.prompt, str):
            return super()._request_completion(request, settings, json_schema)
        response = self._send_request(self._create_text_completion, request, settings, prompt=request.prompt)
        return self._parse_response(request, response, response.choices[0].text)

    def _create_text_completion(self, extra_body: dict[str, Any], **body: Any) -> Any:
        # The SDK's method for this route is deprecated, but vLLM still serves it.
        return self._client.post("/completions", body=body | extra_body, cast_to=self._sdk.types.Completion)

    def _request_prompt_logprobs(self, spans: list[Span]) -> list[list[dict[str, Any]]]:
        """Return the `logprob` and the `rank` of each scored token of each of `spans`."""
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        prompts = [span.token_ids for span in spans]
        response = self._create_text_completion(options, model=self._config.model_name, prompt=prompts)
        choices = sorted(response.choices, key=lambda choice: choice.index)
        return [
            [choice.prompt_logprobs[index][str(token_ids[index])] for index in range(start, len(token_ids))]
            for choice, (token_ids, start) in zip(choices, spans, strict=True)
        ]

    def _render_prompt(self, prompt: Prompt, settings: SamplingParams) -> tuple[str, bool]:
        """Return the text of `prompt` after the server's chat template, if that applies, and whether it is raw."""
        if isinstance(prompt, str) and not settings.chat_template:
            return prompt, True
        body = self._build_extra_body(settings) | {"chat_template_kwargs": settings.template_variables}
        token_ids = self._call_tokenizer("tokenize", messages=to_messages(prompt), **body)["tokens"]
        return self._call_tokenizer("detokenize", tokens=token_ids)["prompt"], False

    def _fetch_token_ids(self, text: str, is_raw: bool) -> "array[int]":
        return array("i", self._call_tokenizer("tokenize", prompt=text, add_special_tokens=is_raw)["tokens"])

    def _call_tokenizer(self, route: str, **body: Any) -> Any:
        url = f"{self._config.base_url.removesuffix('/v1')}/{route}"
        return self._client.post(url, body={"model": self._config.model_name, **body}, cast_to=object)
